"""What a stack's settings stand for: its hardware and its price, known before it exists."""

from dataclasses import dataclass, field

from podlaunch.spec.hardware import PRICES_DATED
from podlaunch.spec.stackconfig import Ec2Config, TpuConfig

_SPOT = "spot and preemptible capacity costs less, and can be taken away at any time"
_RESERVED = "a reservation bills by its own terms, whether or not the stack is up"
_ALSO_BILLED = "disks, public addresses, the bucket and data sent out of the region"


@dataclass(frozen=True)
class Offer:
    accelerator: str
    device: str
    hosts: int
    slots: int
    summary: str
    price_per_hour: float | None  # of the whole stack
    price_notes: list[str] = field(default_factory=list)


def of_tpu(config: TpuConfig, zones: list[str]) -> Offer:
    """With several zones, the price is that of the dearest."""
    pod, capacity = config.slice, config.chosen_capacity
    if config.grant:
        price, notes = (
            0.0,
            [
                f"the chips are free only if your grant names {capacity} {pod.name.partition('-')[0]} in {zones[0]}",
                f"still billed: {_ALSO_BILLED}",
            ],
        )
    else:
        price, notes = max(map(pod.price, zones)), _list_price_notes("", capacity)
    summary = f"TPU {pod.name}, {capacity}{', queued' if config.is_queued else ''}: {_count(pod.hosts, 'host')}"
    return Offer(
        "tpu",
        f"TPU {pod.name}",
        pod.hosts,
        pod.chips_per_host,
        f"{summary} with {_count(pod.chips_per_host, 'chip')}{' each' * (pod.hosts > 1)}",
        *_overridden(config.price_per_hour, price, notes),
    )


def of_ec2(config: Ec2Config) -> Offer:
    row, capacity = config.instance_type, "reserved" if config.reservation else config.capacity
    price = None if row.price is None else row.price * config.hosts
    contents = f"{row.gpus} x {row.gpu} and {row.nvme_disks * row.nvme_gb:,} GB of NVMe{' each' * (config.hosts > 1)}"
    return Offer(
        "gpu",
        row.gpu,
        config.hosts,
        row.gpus,
        f"EC2 {row.name}, {capacity}: {_count(config.hosts, 'host')} with {contents}",
        *_overridden(config.price_per_hour, price, _list_price_notes(" for us-east-1", capacity)),
    )


def price_text(price: float | None) -> str:
    return "an unknown price" if price is None else f"${price:,.2f} an hour"


def _overridden(given: float | None, price: float | None, notes: list[str]) -> tuple[float | None, list[str]]:
    if given is not None:
        return given, ["the price is from your stack file"]
    if price is None:
        return None, ["the catalogue has no price for this type; set podlaunch:price_per_hour"]
    return round(price, 4), notes


def _list_price_notes(where: str, capacity: str) -> list[str]:
    special = {"spot": [_SPOT], "preemptible": [_SPOT], "reserved": [_RESERVED]}.get(capacity, [])
    return [f"the on-demand list price{where} as of {PRICES_DATED}, without {_ALSO_BILLED}", *special]


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"
