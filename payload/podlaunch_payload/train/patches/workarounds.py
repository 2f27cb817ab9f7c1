"""What the pinned libraries need in order to behave, each with its reason.

Loaded while those libraries are being imported, so nothing here imports them at the top.
"""

import os
import socket
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from podlaunch_payload.agent import hostenv
from podlaunch_payload.helper import locks
from podlaunch_payload.train.patches import zero_resume


def patch_deepspeed(deepspeed: ModuleType) -> None:
    # On CPU it spends minutes compiling an optional all-reduce at its first start. Its own switch, in
    # `ops.__compatible_ops__`, runs compilers and queries GPUs when read, which its launchers would then do too.
    if backend := sys.modules.get("deepspeed.comm.torch"):
        vars(backend)["build_shm_op"] = lambda: None
    zero_resume.patch_engine(deepspeed.DeepSpeedEngine)
    if "LAUNCH_RUN" not in os.environ and os.access(sys.prefix, os.W_OK):  # the agent does it for its own jobs
        hostenv.prepare_nvidia_libraries(Path(sys.prefix))


def avoid_quadratic_attention(sdpa_attention: Any) -> None:
    """Makes transformers repeat the key heads wherever a GPU cannot run flash attention.

    Without a mask, transformers leaves the grouped heads to torch. Of torch's kernels for a GPU older than Ampere, or
    for 32 bits, only the plain one takes them, and it keeps every head's scores: 8 GiB a layer at 8,192 tokens.
    """
    stock = getattr(sdpa_attention, "use_gqa_in_sdpa", None)
    if stock is None:  # an older transformers always repeats them
        return
    torch = sys.modules["torch"]

    def leaves_groups_to_torch(attention_mask: Any, key: Any, *more: Any, **options: Any) -> bool:
        if key.is_cuda:
            is_16_bit = key.dtype != torch.float32 or torch.is_autocast_enabled()
            if torch.cuda.get_device_capability(key.device) < (8, 0) or not is_16_bit:
                return False
        return bool(stock(attention_mask, key, *more, **options))

    sdpa_attention.use_gqa_in_sdpa = leaves_groups_to_torch


def lock_builds_by_flock(file_baton: Any) -> None:
    """torch's own lock is a file that a killed rank leaves behind, and for which every later run waits for ever."""

    class FileBaton:
        def __init__(self, path: str, *_: Any, **__: Any) -> None:
            self._path = Path(f"{path}.flock")

        def try_acquire(self) -> bool:
            self._descriptor = locks.acquire(self._path)
            return True

        def release(self) -> None:
            os.close(self._descriptor or -1)

    file_baton.FileBaton = FileBaton


def patch_rendezvous(distributed: Any) -> None:
    if hasattr(distributed, "TCPStore"):
        _keep_rendezvous_on_loopback(distributed)
        _keep_process_groups_apart(distributed)


def _keep_process_groups_apart(distributed: Any) -> None:
    """Give each process that a rank starts its own keys in torchrun's store.

    The store outlives them, so a shell script's second stage would read the first one's addresses, and hang.
    """
    rendezvous = vars(sys.modules["torch.distributed.rendezvous"])
    connect = rendezvous.get("_create_c10d_store")
    if connect is None:
        return

    def connect_apart(hostname: str, port: int, rank: int, *args: Any, **kwargs: Any) -> Any:
        store = connect(hostname, port, rank, *args, **kwargs)
        if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
            return store
        turn = store.add(f"podlaunch/connections-of-rank-{rank}", 1)
        return store if turn == 1 else distributed.PrefixStore(f"podlaunch/turn-{turn}", store)

    rendezvous["_create_c10d_store"] = connect_apart


def _keep_rendezvous_on_loopback(distributed: Any) -> None:
    """torch's rendezvous store listens on every interface, unauthenticated, whatever address it is given."""
    listeners: set[tuple[str, int]] = set()

    class TCPStore(distributed.TCPStore):  # type: ignore[misc]
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            given = dict(zip(("host_name", "port", "world_size", "is_master"), args, strict=False)) | kwargs
            address = (given.get("host_name", ""), given.get("port", 0))
            serves = given.get("is_master") and given.get("master_listen_fd") is None
            if serves and address[0].startswith("127.") and address[1] and address not in listeners:
                listeners.add(address)
                listener = socket.create_server(address)
                kwargs["master_listen_fd"] = listener.detach()
            super().__init__(*args, **kwargs)

    distributed.TCPStore = TCPStore
    vars(sys.modules["torch.distributed.rendezvous"])["TCPStore"] = TCPStore


def train_no_further_when_complete(trainer: Any) -> None:
    """Resumed at its last step in the middle of an epoch, Trainer takes one more step. So it does when told to stop."""
    run_epoch = getattr(trainer, "_run_epoch", None)
    if run_epoch is None:
        return

    def run_unless_complete(*args: Any, **kwargs: Any) -> None:
        if trainer.state.global_step >= trainer.state.max_steps or trainer.control.should_training_stop:
            trainer.control.should_training_stop = True
        else:
            run_epoch(*args, **kwargs)

    trainer._run_epoch = run_unless_complete
