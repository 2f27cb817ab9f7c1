"""The former place of `store.commits`."""

from podlaunch_payload.store.commits import *  # noqa: F403
