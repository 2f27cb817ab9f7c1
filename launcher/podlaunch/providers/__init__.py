"""The clouds and the kinds of host that they rent. `base` has the interfaces, and `registry` the tables.

The SDKs take seconds to import, so `aws.api` and `google.apis` import them only when a call is made.
"""
