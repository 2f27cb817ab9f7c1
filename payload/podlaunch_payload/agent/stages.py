"""The former place of `store.stages`."""

from podlaunch_payload.store.stages import *  # noqa: F403
