"""Installs the start-up hook. Python imports this file at its start, because the folder is on the job's PYTHONPATH.

Other Pythons that a job may call, such as a system tool's, are left alone.
"""

import os
import sys

if os.path.realpath(sys.prefix) == os.path.realpath(os.environ.get("LAUNCH_ENVIRONMENT", "/nonexistent")):
    from podlaunch_payload import startup

    startup.install()
