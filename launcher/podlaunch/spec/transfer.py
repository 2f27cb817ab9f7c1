"""What the clouds charge for moving data: list prices in US dollars a GB, for the US, before any free allowance."""

from dataclasses import dataclass

# A charge below this many dollars is not mentioned.
WORTH_MENTIONING = 1.0


@dataclass(frozen=True)
class Charge:
    """A price for moving data, and why it applies."""

    per_gb: float
    reason: str  # completes "since ..."

    def of(self, size: float) -> float:
        """Return the dollars that `size` bytes cost."""
        return self.per_gb * size / 1e9

    def text(self, size: float) -> str:
        return f"about ${self.of(size):,.0f} at the list price of ${self.per_gb:g} a GB, since {self.reason}"


def between_regions(bucket_region: str, hosts_region: str) -> Charge:
    """Return the charge between two regions of one cloud. Between continents it can be several times as much."""
    return Charge(0.02, f"the bucket is in {bucket_region} and the hosts in {hosts_region}")
