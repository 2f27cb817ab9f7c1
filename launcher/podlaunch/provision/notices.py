"""Where hosts hear that the cloud is about to stop them."""

from podlaunch.provision import spot
from podlaunch.spec.cluster import Cluster
from podlaunch_payload.agent.protocol import Metadata


def source_of(cluster: Cluster) -> Metadata | None:
    """Return the metadata server that the agents watch for notices, or None if no notice can come."""
    return spot.metadata_of(cluster) if spot.is_spot(cluster) else None
