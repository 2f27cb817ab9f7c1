"""What the clouds charge for moving data: list prices in US dollars a GB, for the US, before any free allowance."""

from dataclasses import dataclass

# A charge below this many dollars is not mentioned.
WORTH_MENTIONING = 1.0
_OUT_OF_THE_CLOUD = {"s3": 0.09, "gs": 0.12}


@dataclass(frozen=True)
class Charge:
    per_gb: float
    reason: str  # completes "since ..."

    def of(self, size: float) -> float:
        return self.per_gb * size / 1e9

    def text(self, size: float) -> str:
        return f"about ${self.of(size):,.0f} at the list price of ${self.per_gb:g} a GB, since {self.reason}"


def out_of_the_cloud(url: str) -> Charge:
    scheme = url.partition("://")[0]
    return Charge(_OUT_OF_THE_CLOUD[scheme], f"it leaves {'AWS' if scheme == 's3' else 'Google Cloud'}")


def between_regions(bucket_region: str, hosts_region: str) -> Charge:
    """Between continents it can cost several times as much."""
    return Charge(0.02, f"the bucket is in {bucket_region} and the hosts in {hosts_region}")


def through_nat(subnet: str) -> Charge:
    return Charge(0.045, f"{subnet} reaches S3 through NAT, where an S3 gateway endpoint would be free")


def download_text(url: str, size: float) -> str:
    """Say what bringing this much from a bucket to this machine costs. Empty if that is not worth mentioning."""
    charge = out_of_the_cloud(url)
    return charge.text(size) if charge.of(size) >= WORTH_MENTIONING else ""
