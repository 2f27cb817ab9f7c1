"""Support for Lightning's Trainer and Fabric, under the names `lightning` and `pytorch_lightning`.

The two names are separate copies of one library, so nothing here imports either. A patch is given its copy.
"""

PACKAGE = "lightning"
