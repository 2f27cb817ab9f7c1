"""Works out from a checkpoint's file names what wrote it, and on how many ranks it can be resumed."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from packaging.version import Version

from podlaunch.errors import InputError, RefusedError
from podlaunch.progress import Event, Report
from podlaunch_payload import text
from podlaunch_payload.agent.layout import checkpoints_in
from podlaunch_payload.helper import files
from podlaunch_payload.train.xla import SPMD_MARK

STATE_FILE = "trainer_state.json"
# torch.distributed.checkpoint reshards what it loads. Lightning's one file and accelerate's optimizer file are whole.
_FITS_ANY_RANKS = re.compile(r"(^|/)(\.metadata|optimizer\.bin)$|\.ckpt$")


@dataclass(frozen=True)
class Layout:
    """How a checkpoint is sharded."""

    ranks: int | None  # None unless a Trainer wrote it
    is_zero: bool
    obstacle: str  # why it fits only the ranks that wrote it; empty if it fits any
    is_zero_3: bool = False

    def refuse_other_size(self, what: str, before: str, now: str) -> None:
        """Raise RefusedError if the checkpoint fits only the ranks that wrote it."""
        if self.obstacle:
            raise RefusedError(
                f"{what} was saved on {before}, and this stack has {now}. {self.obstacle}, so resume it on {before}."
            )

    def check_converter(self, ranks: int, deepspeed: str, report: Report) -> None:
        """Refuse or warn if this version of DeepSpeed cannot reshard the checkpoint. An empty version is not known."""
        if not (self.is_zero and deepspeed) or self.ranks in (None, ranks):
            return
        problem = (
            f"the checkpoint was saved on {self.ranks} ranks, and DeepSpeed {deepspeed} cannot reshard it for {ranks}"
        )
        advice = f"Resume it on {self.ranks} ranks, or with DeepSpeed {'0.18' if self.is_zero_3 else '0.14.5'} or later"
        if Version(deepspeed) < Version("0.14.5"):  # its converter takes only Megatron's checkpoints
            raise RefusedError(f"{problem}. {advice}.")
        if self.is_zero_3 and Version(deepspeed) < Version("0.18"):
            report(Event("warning", f"{problem} unless the optimizer has a single parameter group. {advice}"))

    def warn_of_other_ranks(self, ranks: int, report: Report) -> None:
        """Warn that a resume is not exact, if the checkpoint was saved on another number of ranks."""
        if self.ranks not in (None, ranks):
            change = f"the checkpoint was saved on {self.ranks} ranks, and this stack has {ranks}"
            reason = "sums are taken in another order, and other random numbers are drawn"
            report(Event("warning", f"{change}, so the result will not equal an unbroken run's: {reason}"))


def layout_of(paths: Iterable[str]) -> Layout:
    """Return the layout of a checkpoint that has these files."""
    names = list(paths)
    if any(name.endswith(("/_METADATA", "/tensorstore_index.json")) for name in names):  # Orbax and EasyDeL reshard
        return Layout(None, False, "")
    if STATE_FILE not in names:
        if any(map(_FITS_ANY_RANKS.search, names)) and not any("zero_pp_rank_" in name for name in names):
            return Layout(None, False, "")
        return Layout(None, False, "It is not a Trainer's, and only its script knows how it is sharded")
    shards = {match[1] for name in names if (match := re.search(r"zero_pp_rank_(\d+)_.*optim_states", name))}
    rng_files = [name for name in names if re.fullmatch(r"rng_state(_\d+)?\.pth", name)]
    obstacle = ""
    if any("/offloaded_tensors/" in name for name in names):
        obstacle = "Its optimizer is in NVMe swap files, which DeepSpeed cannot reshard"
    elif any(re.match(r"rank\d+-of-|.*_fsdp|optimizer_0/", name) for name in names):
        obstacle = "It is sharded by FSDP"
    spmd_devices = next(
        (int(match[1]) for name in names if (match := re.fullmatch(SPMD_MARK.format(r"(\d+)"), name))), 0
    )
    is_zero_3 = any(re.search(r"zero_pp_rank_\d+_.*model_states", name) for name in names)
    return Layout(spmd_devices or len(shards) or len(rng_files) or 1, bool(shards), obstacle, is_zero_3)


def layout_of_imported(folder: Path) -> Layout:
    """Return the layout of a --resume-from folder. Raises as `step_of_imported` does."""
    step_of_imported(folder)
    return layout_of(files.walk(folder))


def step_of_imported(folder: Path) -> int:
    """Return the step of a --resume-from folder. Raises unless it is a Trainer's checkpoint that can be resumed."""
    if not folder.is_dir():
        raise InputError(f"--resume-from: {text.missing_path(folder) if not folder.exists() else 'name a folder.'}")
    if not (folder / STATE_FILE).exists():
        inner = checkpoints_in(folder)
        advice = f"Did you mean {inner[max(inner)]}?" if inner else "To start from a model, name it as train.model."
        raise InputError(f"--resume-from: {folder} has no {STATE_FILE}, so Trainer did not save it. {advice}")
    if not any(folder.glob("*optimizer*")) and not any(folder.glob("global_step*/*optim_states.pt")):
        raise InputError(f"--resume-from: {folder} has no optimizer state. Name it as train.model instead.")
    try:
        return int(json.loads((folder / STATE_FILE).read_bytes())["global_step"])
    except (ValueError, KeyError, TypeError):
        raise InputError(f"--resume-from: {folder / STATE_FILE} is damaged. Name an earlier checkpoint.") from None
