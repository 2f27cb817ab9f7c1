"""A link is a job's `run:NAME`, resolved to the exact files that make up that run's model."""

import dataclasses
import hashlib
import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from podlaunch import paths
from podlaunch.deploy.bundles import Bundle
from podlaunch.progress import Meter, Report
from podlaunch_payload.helper import files
from podlaunch_payload.locations import RUN_PREFIX, is_url

_PIN_LENGTH = 12


@dataclass(frozen=True)
class Layer:
    """A whole model or an adapter. `parts` together make its folder: a store has one for each host that saved files.

    `run` is the run whose removal deletes the files, if there is one. With `attempt`, they are that attempt's model.
    """

    parts: list[Bundle]
    adapter: dict[str, Any] | None = None  # its adapter_config.json
    profile: str = ""  # the AWS profile that can read the parts
    run: str = ""
    run_id: str = ""
    attempt: int = 0

    @property
    def files(self) -> Bundle:
        """All of the parts' files, without a root. For a single part, the digest is that part's own."""
        return Bundle("", [entry for part in self.parts for entry in part.entries])

    @property
    def size(self) -> int:
        return sum(entry.size for entry in self.files.entries)


@dataclass(frozen=True)
class HubModel:
    name: str
    revision: str  # a commit, or empty for the base of a script's adapter that names none
    bytes: int = 0  # 0 if it is not known


@dataclass(frozen=True)
class Link:
    """A model: a whole one, which is `hub` or else the first layer, and the adapters on it, oldest first.

    Under a job's `inputs`, a link may also be an adapter alone, if its base is not known.
    """

    layers: list[Layer]
    hub: HubModel | None = None
    # The rest describes the run that the job names, and is empty in the link to an adapter's base.
    run: str = ""
    run_id: str = ""
    attempt: int = 0
    pin: str = ""  # `digest` at submission. Staging a Hub model changes the digest, and not this.
    came_from: list[str] = field(default_factory=list)  # what that run started from, and so on back
    lora: dict[str, Any] | None = None  # that run's `train.lora`, if its adapter is one that can be continued
    is_continued: bool = False  # the last adapter is trained further, and not merged

    @property
    def digest(self) -> str:
        hub = (self.hub.name, self.hub.revision) if self.hub else None
        contents = ascii((hub, [layer.files.digest for layer in self.layers]))
        return hashlib.sha256(contents.encode()).hexdigest()[:24]

    @property
    def location(self) -> str:
        """The pinned form of `run:NAME`, which stands in the stored job."""
        return f"{RUN_PREFIX}{self.run}@{self.pin}"

    @property
    def adapters(self) -> list[Layer]:
        return [layer for layer in self.layers if layer.adapter is not None]

    @property
    def base(self) -> "Link":
        """The model that the last adapter was trained on."""
        return Link(self.layers[:-1], self.hub)

    @property
    def merged_folder(self) -> str:
        """The name, among a host's inputs, of the folder with this model as a whole one."""
        return f"{self.digest}-merged" if self.adapters else self.layers[0].files.digest

    @property
    def size(self) -> int:
        return sum(layer.size for layer in self.layers) + (self.hub.bytes if self.hub else 0)

    @property
    def is_empty(self) -> bool:
        return not (self.layers or self.hub)

    def pinned(self) -> "Link":
        return dataclasses.replace(self, pin=self.digest[:_PIN_LENGTH])

    def with_layers(self, change: Callable[[Layer], Layer]) -> "Link":
        return dataclasses.replace(self, layers=[change(layer) for layer in self.layers])


def bundles_of(links: dict[str, Link]) -> dict[str, Bundle]:
    """Return every part of the links, under a name that is fit to be shown."""
    found = {}
    for key, link in links.items():
        parts = [part for layer in link.layers for part in layer.parts]
        for number, part in enumerate(parts, 1):
            found[f"{key} (part {number} of {len(parts)})" if len(parts) > 1 else key] = part
    return found


def split(location: str) -> tuple[str, str]:
    """Return the run's name and the pin, which may be empty, of `run:NAME` or `run:NAME@PIN`."""
    name, _, pin = location.removeprefix(RUN_PREFIX).partition("@")
    return name, pin


def small_files_folder(location: str) -> Path:
    """Return where the config and tokenizer of a pinned `run:NAME@PIN` are. Pinning a job puts them there."""
    name, pin = split(location)
    assert pin, f"{location} has not been pinned"
    return _cache() / f"{name}-{pin}"


def save_small_files(link: Link, base: Path, adapters: Iterable[Path]) -> None:
    """Fill the link's folder of small files from the folders of its base and its adapters."""
    from podlaunch_payload.train import lineage

    target = small_files_folder(link.location)
    draft = files.temporary_beside(target)
    draft.mkdir(parents=True)
    try:
        for name, source in lineage.companions(base, list(adapters)).items():
            files.write_atomically(draft / name, source.read_bytes(), durable=False)
        if any(holds_whole_weights(layer.adapter or {}) for layer in link.layers):
            _lengthen_vocabulary(draft)
        draft.rename(target)
    except OSError:
        if not target.exists():  # else another command has just made it
            raise
    finally:
        files.remove(draft)


def holds_whole_weights(adapter: dict[str, Any]) -> bool:
    """Return whether an adapter with this config replaces weights of its base, as it does for new tokens."""
    return bool(adapter.get("modules_to_save") or adapter.get("trainable_token_indices"))


def _lengthen_vocabulary(folder: Path) -> None:
    """Make the config's vocabulary cover the tokens that an adapter has added, as merging it does."""
    if not (folder / "tokenizer.json").exists() or not (folder / "config.json").exists():
        return
    added = json.loads((folder / "tokenizer.json").read_bytes()).get("added_tokens", [])
    config = json.loads((folder / "config.json").read_bytes())
    text_config = config.get("text_config", config)
    if "vocab_size" in text_config:
        text_config["vocab_size"] = max([text_config["vocab_size"], *(token["id"] + 1 for token in added)])
        (folder / "config.json").write_text(json.dumps(config, indent=2))


def copy_here(layer: Layer, report: Report, endings: tuple[str, ...] = ("",)) -> Path:
    """Return a folder on this machine with those of a layer's files whose names have one of the `endings`."""
    if len(layer.parts) == 1 and not is_url(layer.parts[0].root):
        return Path(layer.parts[0].root)
    from podlaunch.providers import buckets

    folder = _cache() / layer.files.digest
    folder.mkdir(parents=True, exist_ok=True)
    for part in layer.parts:
        entries = [entry for entry in part.entries if entry.path.endswith(endings) and not entry.is_folder]
        if is_url(part.root):
            store = buckets.open_store(part.root, layer.profile)
            store.on_bytes = Meter(report, "the earlier model", sum(entry.size for entry in entries), None).add
            store.fetch("", entries, folder)
            continue
        for entry in entries:
            link, draft = files.below(folder, entry.path), files.temporary_beside(folder / "link")
            link.parent.mkdir(parents=True, exist_ok=True)
            draft.symlink_to(Path(part.root, entry.path))
            draft.replace(link)
    return folder


def _cache() -> Path:
    return paths.cache() / "from-runs"
