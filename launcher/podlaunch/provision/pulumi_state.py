"""What podlaunch reads from a stack's Pulumi state."""

import datetime
from dataclasses import dataclass, field
from typing import Any

from podlaunch.providers.registry import HOST_KINDS
from podlaunch.spec import outputs

MACHINE_TYPES = tuple(name for kind in HOST_KINDS.values() for name in kind.machine_types)
ZONAL_TYPES = tuple(name for kind in HOST_KINDS.values() for name in kind.zonal_types)
FIREWALL_TYPES = (*(name for kind in HOST_KINDS.values() for name in kind.firewall_types), outputs.MEMBERS_TYPE)
_ROOT_TYPE = "pulumi:pulumi:Stack"

Resource = dict[str, Any]


@dataclass(frozen=True)
class Snapshot:
    resources: list[Resource] = field(default_factory=list)
    pending: list[Resource] = field(default_factory=list)  # operations that an interrupted update had begun

    @property
    def is_empty(self) -> bool:
        return not self.pending and not self.resources

    @property
    def output(self) -> Any:
        roots = self.of_type(_ROOT_TYPE)
        return roots[0].get("outputs", {}).get(outputs.NAME) if roots else None

    @property
    def machines(self) -> list[Resource]:
        return self.of_type(*MACHINE_TYPES)

    @property
    def kept(self) -> list[Resource]:
        """The resources that `pulumi destroy` would not delete."""
        return [each for each in self.resources if any(map(each.get, ("protect", "retainOnDelete", "external")))]

    @property
    def provider(self) -> outputs.Provider | None:
        """For podlaunch's own stacks this is known before any host exists."""
        pins = {each["outputs"]["role"]: each["outputs"]["value"] for each in self.of_type(outputs.PIN_TYPE)}
        if "identity" not in pins or "zone" not in pins:
            return None
        return outputs.Provider(**{**pins["identity"], "zone": pins["zone"]})

    @property
    def born(self) -> float:
        """When the newest machine was made."""
        stamps = [each["created"] for each in self.machines if each.get("created")]
        return max((datetime.datetime.fromisoformat(stamp).timestamp() for stamp in stamps), default=0)

    def of_type(self, *types: str) -> list[Resource]:
        return [each for each in self.resources if each["type"] in types]


def label_of(urn: str) -> str:
    """As in "Instance podlaunch-p4d-0"."""
    *_, types, name = urn.split("::")
    return f"{types.rpartition(':')[2]} {name}"
