"""Fixes for faults in torch, transformers, DeepSpeed and bitsandbytes, each with its reason.

Loaded while those libraries are being imported, so nothing here imports them at the top.
"""

import atexit
import os
import socket
import sys
import time
from pathlib import Path
from types import ModuleType
from typing import Any

from podlaunch_payload.agent import hostenv
from podlaunch_payload.helper import locks


def patch_deepspeed(_deepspeed: ModuleType) -> None:
    """Skip a slow build of DeepSpeed's, and let its other builds find NVIDIA's libraries."""
    # On CPU, DeepSpeed spends minutes compiling an optional all-reduce at its first start. Its own switch, in
    # `ops.__compatible_ops__`, runs compilers and queries GPUs when read, which its launchers would then do too.
    if backend := sys.modules.get("deepspeed.comm.torch"):
        vars(backend)["build_shm_op"] = lambda: None
    if "LAUNCH_RUN" not in os.environ and os.access(sys.prefix, os.W_OK):  # the agent does it for its own jobs
        hostenv.prepare_nvidia_libraries(Path(sys.prefix))


def avoid_quadratic_attention(sdpa_attention: Any) -> None:
    """Make transformers repeat the key heads wherever a GPU cannot run flash attention.

    Without a mask, transformers leaves the grouped heads to torch. Of torch's kernels for a GPU older than Ampere, or
    for 32 bits, only the plain kernel takes grouped heads, and it keeps every head's scores in memory: 8 GiB a layer
    at 8,192 tokens.
    """
    stock = getattr(sdpa_attention, "use_gqa_in_sdpa", None)
    if stock is None:  # an older transformers always repeats them
        return
    torch = sys.modules["torch"]

    def use_grouped_heads(attention_mask: Any, key: Any, *more: Any, **options: Any) -> bool:
        if key.is_cuda:
            is_16_bit = key.dtype != torch.float32 or torch.is_autocast_enabled()
            if torch.cuda.get_device_capability(key.device) < (8, 0) or not is_16_bit:
                return False
        return bool(stock(attention_mask, key, *more, **options))

    sdpa_attention.use_gqa_in_sdpa = use_grouped_heads


def keep_four_bit_layers_trainable(layers: ModuleType) -> None:
    """Keep bitsandbytes from repacking a 4-bit layer at its first pass in evaluation mode, on CPUs with AVX-512.

    The kernel for that format has no backward pass. No gradient would flow through the base model from then on, and a
    restart, which loads the model afresh, would change the result.
    """
    vars(layers)["has_avx512bf16"] = lambda: False


def lock_builds_by_flock(file_baton: Any) -> None:
    """Make torch lock its builds of extensions with flock, which ends with the process.

    torch's own lock is a file that a killed rank leaves behind, and for which every later run waits for ever.
    """

    class FileBaton:
        def __init__(self, path: str, *_: Any, **__: Any) -> None:
            self._path = Path(f"{path}.flock")

        def try_acquire(self) -> bool:
            self._descriptor = locks.acquire(self._path)  # it blocks, so torch never has to call `wait`
            return True

        def release(self) -> None:
            os.close(self._descriptor or -1)

    file_baton.FileBaton = FileBaton


def patch_rendezvous(distributed: Any) -> None:
    if hasattr(distributed, "TCPStore"):  # a torch that was built without distributed support has none
        _keep_rendezvous_on_loopback(distributed)
        _separate_store_keys(distributed)


def wait_for_gloo_at_exit(distributed: Any) -> None:
    """Pause at exit, so that gloo's threads can free their last tensors.

    They take the GIL to do so, and a thread that asks for the GIL once Python is shutting down aborts the rank.
    """

    @atexit.register
    def wait() -> None:
        if distributed.is_available() and distributed.is_initialized() and "gloo" in str(distributed.get_backend()):
            time.sleep(0.5)


def _separate_store_keys(distributed: Any) -> None:
    """Give each process that a rank starts its own keys in torchrun's store.

    The store outlives them, so a shell script's second stage would read the first one's addresses, and hang.
    """
    rendezvous = vars(sys.modules["torch.distributed.rendezvous"])
    connect = rendezvous.get("_create_c10d_store")
    if connect is None:
        return

    def connect_with_own_keys(hostname: str, port: int, rank: int, *args: Any, **kwargs: Any) -> Any:
        store = connect(hostname, port, rank, *args, **kwargs)
        if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
            return store
        count = store.add(f"podlaunch/connections-of-rank-{rank}", 1)
        return store if count == 1 else distributed.PrefixStore(f"podlaunch/turn-{count}", store)

    rendezvous["_create_c10d_store"] = connect_with_own_keys


def _keep_rendezvous_on_loopback(distributed: Any) -> None:
    """Make a rendezvous store that is given a loopback address listen only there.

    torch's store listens on every interface, without authentication, whatever address it is given.
    """
    listeners: set[tuple[str, int]] = set()

    class TCPStore(distributed.TCPStore):  # type: ignore[misc]
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            options = dict(zip(("host_name", "port", "world_size", "is_master"), args, strict=False)) | kwargs
            address = (options.get("host_name", ""), options.get("port", 0))
            serves = options.get("is_master") and options.get("master_listen_fd") is None
            if serves and address[0].startswith("127.") and address[1] and address not in listeners:
                listeners.add(address)
                listener = socket.create_server(address)
                kwargs["master_listen_fd"] = listener.detach()
            super().__init__(*args, **kwargs)

    distributed.TCPStore = TCPStore
    vars(sys.modules["torch.distributed.rendezvous"])["TCPStore"] = TCPStore


def skip_epoch_when_complete(trainer: Any) -> None:
    """Keep a Trainer from taking a step when it has reached `max_steps`, or has been told to stop.

    A Trainer that resumes in the middle of an epoch takes one step before it checks either condition.
    """
    run_epoch = getattr(trainer, "_run_epoch", None)
    if run_epoch is None:  # an older transformers has no such method
        return

    def run_unless_complete(*args: Any, **kwargs: Any) -> None:
        if trainer.state.global_step >= trainer.state.max_steps or trainer.control.should_training_stop:
            trainer.control.should_training_stop = True
        else:
            run_epoch(*args, **kwargs)

    trainer._run_epoch = run_unless_complete
