"""Lets Lightning work on several hosts that share no disk. By itself it expects one host, or a disk that all share."""

import contextlib
import functools
import inspect
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import distributed

from podlaunch_payload.agent import hardlinks, put_back, save_paths
from podlaunch_payload.agent.layout import AttemptFolder
from podlaunch_payload.errors import InputError
from podlaunch_payload.helper import files
from podlaunch_payload.train.patches.joining import MUST_JOIN_VARIABLE

_CHUNK_BYTES = 64 << 20
# For each Trainer and Fabric of this process so far, whether it was written for one device and has got every host.
_widened: list[bool] = []


def use_every_rank(connector_class: Any) -> None:
    """Fill in `devices` and `num_nodes` where a script has left them at their defaults, which stand for one host."""
    construct = connector_class.__init__
    signature = inspect.signature(construct)
    # Read once, since Lightning deletes WORLD_SIZE after a fit, unless torchrun started the process.
    shape = functools.cache(_shape_of_job)

    @functools.wraps(construct)
    def construct_for_job(*args: Any, **kwargs: Any) -> None:
        call = signature.bind(*args, **kwargs)
        # Lightning reads the host's number from a variable that only torchrun sets.
        if worker := os.environ.get("LAUNCH_WORKER"):
            os.environ.setdefault("NODE_RANK", worker)
        is_for_one_device = False
        if hosts_and_slots := shape():
            devices, nodes = call.arguments.get("devices", "auto"), call.arguments.get("num_nodes", 1)
            call.arguments.update(_for_every_rank(devices, nodes, *hosts_and_slots))
            is_for_one_device = hosts_and_slots[1] == nodes == 1 and call.arguments.get("strategy", "auto") == "auto"
        construct(*call.args, **call.kwargs)
        args[0].podlaunch_is_for_one_device = is_for_one_device

    connector_class.__init__ = construct_for_job


def _shape_of_job() -> tuple[int, int] | None:
    """Return the number of hosts and of this host's ranks, if the job has several ranks that must train together."""
    if MUST_JOIN_VARIABLE not in os.environ or int(os.environ.get("WORLD_SIZE") or 1) == 1:
        return None
    return int(os.environ["LAUNCH_NUM_WORKERS"]), int(os.environ["LOCAL_WORLD_SIZE"])


def _for_every_rank(devices: Any, nodes: Any, hosts: int, slots: int) -> dict[str, Any]:
    """Return the arguments that make Lightning use the ranks that the engine has started."""
    count = len(devices) if isinstance(devices, list | tuple) else int(devices) if str(devices).isdigit() else None
    # A script that trains on all devices often tests on one, with a Trainer that only rank 0 makes.
    is_for_one = count == nodes == 1
    _widened.append(is_for_one and slots == 1 and (_widened[0] if _widened else not distributed.is_initialized()))
    if is_for_one and not _widened[-1]:
        return {}
    if count not in (None, slots) or nodes not in (1, hosts):
        raise InputError(
            f"the script gives Lightning devices={devices!r} and num_nodes={nodes!r}, but the job has {hosts} "
            f"host(s) with {slots} rank(s) each. Leave both arguments out, and podlaunch fills them in."
        )
    return {"devices": slots if devices == "auto" else devices, "num_nodes": hosts}


@contextlib.contextmanager
def all_rows_unless_fitting(trainer: Any) -> Iterator[None]:
    """Give each rank all rows in `predict`, `test` and `validate`, if the Trainer would have used one device.

    Such a script expects every prediction back, and Lightning does not gather them from the ranks.
    """
    connector = getattr(trainer, "_accelerator_connector", None)
    if not connector or trainer.state.fn == "fit" or not getattr(connector, "podlaunch_is_for_one_device", False):
        yield
        return
    before, connector.use_distributed_sampler = connector.use_distributed_sampler, False
    try:
        yield
    finally:
        connector.use_distributed_sampler = before


def refuse_to_train_alone(strategy: Any) -> None:
    """Raise if each of the job's ranks is about to train a model of its own."""
    if (shape := _shape_of_job()) and getattr(strategy, "world_size", 1) == 1 and not distributed.is_initialized():
        raise InputError(
            f"the script has Lightning train on one device, but the job has {shape[0]} host(s) with {shape[1]} rank(s) "
            "each, which would all train alone. Leave out `devices` and `strategy`, or use `engine: plain`."
        )


def has_several_hosts(strategy: Any) -> bool:
    """Return whether the strategy's ranks are a process group on several hosts."""
    is_joined = getattr(strategy, "world_size", 1) > 1 and distributed.is_initialized()
    return is_joined and int(os.environ.get("LAUNCH_NUM_WORKERS", "1")) > 1 and getattr(strategy, "num_nodes", 1) > 1


def is_on_disk(path: Any) -> bool:
    return isinstance(path, str | os.PathLike) and bool(path) and "://" not in str(path)


@contextlib.contextmanager
def own_paths(strategy: Any, folder: AttemptFolder) -> Iterator[None]:
    """Inside the block, a path that the strategy broadcasts arrives as the same place on the receiving host.

    Lightning has all ranks use rank 0's paths, but each host has the job's folder at a path of its own.
    """
    if not has_several_hosts(strategy) or "broadcast" in vars(strategy):
        yield
        return
    broadcast = strategy.broadcast

    def broadcast_place(value: Any, src: int = 0) -> Any:
        stored = save_paths.stored_path(folder, value) if is_on_disk(value) and os.path.isabs(value) else None
        stored, value = broadcast((stored, value), src)
        if stored is None or save_paths.may_be_shared(stored) or strategy.global_rank == src:
            return value
        return type(value)(save_paths.on_host(folder, stored))

    strategy.broadcast = broadcast_place
    try:
        yield
    finally:
        del strategy.broadcast


def share(strategy: Any, folder: AttemptFolder, path: Any, with_folders: bool = True) -> None:
    """Give every host the checkpoint files at `path` that only other hosts have. All ranks call this."""
    if not has_several_hosts(strategy):
        return
    root, is_first_on_host = Path(path).absolute() if is_on_disk(path) else None, strategy.local_rank == 0
    stored = root and save_paths.stored_path(folder, root)
    link = os.readlink(root) if root and root.is_symlink() else None
    reports: list[Any] = [None] * strategy.world_size
    distributed.all_gather_object(reports, (stored, link, _sizes_at(root) if root and is_first_on_host else None))
    if not root or any(other != stored for other, _, _ in reports):
        return
    if (target := reports[0][1]) and not os.path.isabs(target):  # as `save_last="link"` makes
        if is_first_on_host and link != target:
            root.parent.mkdir(parents=True, exist_ok=True)
            (temporary := files.temporary_beside(root)).symlink_to(target)
            temporary.replace(root)
        share(strategy, folder, root.parent / target, with_folders)
        return
    holdings = {rank: sizes for rank, (_, _, sizes) in enumerate(reports) if sizes is not None}
    owners = {name: rank for rank, sizes in reversed(holdings.items()) for name in sizes}
    received = []
    for name, owner in sorted(owners.items()):
        if (with_folders or not name) and any(name not in sizes for sizes in holdings.values()):
            is_needed = is_first_on_host and name not in holdings[strategy.global_rank]
            blocks = _broadcast_file(root / name, holdings[owner][name], owner, strategy)
            if is_needed and _write(folder, root / name, blocks):
                received.append(root / name)
            for _ in blocks:  # every rank takes part in the whole broadcast
                pass
    if received:
        stamps = hardlinks.stamps_of(base := root if root.is_dir() else root.parent)
        copies = {name: stamp for name, stamp in stamps.items() if base / name in received}
        hardlinks.remember_copies(folder, base, copies)
    strategy.barrier()


def drop_copies(folder: AttemptFolder, path: Any) -> None:
    """Remove other hosts' files from a path that is saved again. They would otherwise pass for the new save's."""
    stored = save_paths.stored_path(folder, path)
    put_back.remove_other_hosts_files(folder, stored)
    for copy in hardlinks.unchanged_copies(folder):
        if save_paths.is_within(save_paths.stored_path(folder, copy), stored):
            copy.unlink(missing_ok=True)


def files_at(root: Path) -> list[str]:
    """Return the files of a checkpoint, by their paths below it. A checkpoint that is one file has the empty path."""
    if root.is_dir():
        return [name for name in files.walk(root) if not name.endswith("/")]
    return [""] if root.is_file() else []


def _sizes_at(root: Path) -> dict[str, int]:
    return {name: (root / name).stat().st_size for name in files_at(root)}


def _broadcast_file(path: Path, size: int, owner: int, strategy: Any) -> Iterator[torch.Tensor]:
    """Yield the blocks of the owner's file on every rank."""
    is_owner = strategy.global_rank == owner
    with path.open("rb") if is_owner else contextlib.nullcontext() as file:
        for start in range(0, size, _CHUNK_BYTES):
            length = min(_CHUNK_BYTES, size - start)
            if file:
                block = torch.frombuffer(bytearray(file.read(length)), dtype=torch.uint8).to(strategy.root_device)
            else:
                block = torch.empty(length, dtype=torch.uint8, device=strategy.root_device)
            distributed.broadcast(block, owner)
            yield block


def _write(folder: AttemptFolder, path: Path, blocks: Iterator[torch.Tensor]) -> bool:
    """Write a received file. Return False, with a warning, if the disk does not take it: the script may not need it."""
    temporary = files.temporary_beside(path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with temporary.open("wb") as file:
            for block in blocks:
                torch.frombuffer(data := bytearray(len(block)), dtype=torch.uint8).copy_(block)
                file.write(data)
        temporary.replace(path)
    except OSError as error:
        files.remove(temporary)
        hardlinks.warn(folder, f"{path} could not be copied here from the host that saved it: {error.strerror}")
        return False
    return True
