"""Joins the hosts at the job's first use of a device, so that whatever it sets before that still counts."""

import functools
import importlib
import inspect
import multiprocessing
import os
import signal
import sys
import threading
import zlib
from collections.abc import Callable
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

from podlaunch_payload.errors import InputError
from podlaunch_payload.train.jax import (
    CACHE_VARIABLE,
    COORDINATOR_VARIABLE,
    DEVICES_VARIABLE,
    PLATFORM_VARIABLE,
    uses_accelerator,
)

# JAX gives up after five minutes on a host that is still tokenizing, or still uploading. The agent detects stalls.
_TIMEOUT_SECONDS = 7 * 24 * 3600
_CPU_COLLECTIVES = "jax_cpu_collectives_implementation"
_joining = threading.RLock()


def patch_jax(jax: ModuleType) -> None:
    """Make JAX join the hosts when it first needs a device, or when the script calls `jax.distributed.initialize`."""
    bridge: Any = importlib.import_module("jax._src.xla_bridge")
    initialize, backends = jax.distributed.initialize, bridge.backends

    @functools.wraps(initialize)
    def join(*args: Any, **kwargs: Any) -> None:
        """Join with the script's own options, except those that give the hosts' addresses and numbers."""
        _join(initialize, dict(inspect.signature(initialize).bind(*args, **kwargs).arguments))

    @functools.wraps(backends)
    def join_first() -> Any:
        with _joining:
            join()
            bridge.backends = backends
            if multiprocessing.parent_process() is None:
                _check_devices(jax)
        return backends()

    jax.distributed.initialize = join
    bridge.backends = join_first
    _cache_on_every_host(jax)


def _cache_on_every_host(jax: ModuleType) -> None:
    """Let every host write to its own compile cache.

    JAX takes the folder to be shared, and writes from the first process only. The other hosts would compile
    everything again in each attempt, and the first would wait for them.
    """
    compiler: Any = sys.modules.get("jax._src.compiler")
    write = getattr(compiler, "_cache_write", None)
    if not isinstance(write, FunctionType):  # another version of JAX, which then caches on the first host only
        return
    # A copy of the function that sees itself as process 0. The rest of JAX still sees the real number.
    first = SimpleNamespace(global_state=SimpleNamespace(process_id=0))
    names = write.__globals__ | {"distributed": first}
    write_as_first = FunctionType(write.__code__, names, None, write.__defaults__, write.__closure__)

    def write_own(*args: Any, **kwargs: Any) -> None:
        is_own = jax.config.jax_compilation_cache_dir == os.environ.get(CACHE_VARIABLE)
        (write_as_first if is_own else write)(*args, **kwargs)

    compiler._cache_write = write_own


def seed_keras(keras: ModuleType) -> None:
    """Seed Keras alike on all hosts, so that they draw the same initial weights. A script may seed it again."""
    if os.environ["LAUNCH_NUM_WORKERS"] != "1":
        keras.utils.set_random_seed(zlib.crc32(os.environ["LAUNCH_RUN"].encode()) >> 1)


def _join(initialize: Callable[..., None], script_options: dict[str, Any]) -> None:
    """Join the other hosts, unless this process has done so or is a child of the job."""
    if multiprocessing.parent_process():
        return
    coordinator = os.environ.pop(COORDINATOR_VARIABLE, None)
    if not coordinator:
        return
    worker, hosts = int(os.environ["LAUNCH_WORKER"]), os.environ["LAUNCH_HOSTS"].split(",")
    options: dict[str, Any] = dict.fromkeys(("initialization_timeout", "shutdown_timeout_seconds"), _TIMEOUT_SECONDS)
    if os.environ[PLATFORM_VARIABLE] == "gpu":
        options["local_device_ids"] = list(range(int(os.environ[DEVICES_VARIABLE]) // len(hosts)))
    options |= {name: value for name, value in script_options.items() if value is not None}
    options |= {"coordinator_address": coordinator, "coordinator_bind_address": coordinator}
    options |= {"num_processes": len(hosts), "process_id": worker, "cluster_detection_method": "deactivate"}
    _bind_gloo_to(hosts[worker])
    config = sys.modules["jax"].config
    if config.values.get(_CPU_COLLECTIVES) == "none":  # the default of JAX 0.4, with which CPUs cannot cooperate
        config.update(_CPU_COLLECTIVES, "gloo")
    accepted = inspect.signature(initialize).parameters  # an older JAX has fewer
    initialize(**{name: value for name, value in options.items() if name in accepted})
    # Restore Python's SIGTERM handler. JAX's only records the signal, so the job would have to be killed.
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, signal.getsignal(signal.SIGTERM) or signal.SIG_DFL)


def _bind_gloo_to(address: str) -> None:
    """Make gloo listen on `address`. It would use the address of the host's name, which peers often cannot reach."""
    for name in ("jaxlib._jax", "jaxlib.xla_extension"):
        if make := getattr(sys.modules.get(name), "make_gloo_tcp_collectives", None):
            vars(sys.modules[name])["make_gloo_tcp_collectives"] = functools.partial(make, hostname=address)


def _check_devices(jax: ModuleType) -> None:
    """Raise unless JAX finds all of the stack's accelerators, and print what it finds."""
    platform, expected = os.environ[PLATFORM_VARIABLE], int(os.environ[DEVICES_VARIABLE])
    backend, count = jax.default_backend(), jax.device_count()
    if platform != "cpu" and uses_accelerator(dict(os.environ)):
        if backend != platform:
            extra = "tpu" if platform == "tpu" else "cuda13"
            raise InputError(
                f"JAX finds no {platform.upper()}, and would train on the {backend.upper()}. Add jax[{extra}] to the "
                "job's requirements, or set JAX_PLATFORMS=cpu under `env` if that is what you want."
            )
        if count != expected:
            raise InputError(
                f"JAX finds {count} devices, and the stack should have {expected}. Check that it lists every host of "
                "the pod, and that no variable in `env` hides a device."
            )
    if jax.process_index() == 0:
        print(f"podlaunch: JAX's {backend.upper()} devices: {count}; hosts: {jax.process_count()}", file=sys.stderr)
