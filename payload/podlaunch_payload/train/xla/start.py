"""`start SCRIPT ARGS...` or `start -m MODULE ARGS...`: runs the job on this process's devices."""

import os
import queue
import sys
import threading
from pathlib import Path

import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.runtime as xr
from torch_xla._internal import pjrt, tpu

from podlaunch_payload import startup
from podlaunch_payload.errors import InputError
from podlaunch_payload.train.xla import DEVICES_VARIABLE, MODE_VARIABLE, SPMD, hosts, program, workarounds

# This torch_xla cannot load a program from its compile cache, on a TPU or on the CPU.
_VERSION_WITH_BROKEN_CACHE = "2.9."


def main(words: list[str]) -> None:
    job = program.find(words)
    sys.argv = [job.path, *job.args]
    # The job must not see RANK: it is only for reporting a failure, and the runtime numbers the devices differently.
    is_first = os.environ.pop("RANK") == "0"
    devices = join(int(os.environ["LOCAL_RANK"]), int(os.environ["LOCAL_WORLD_SIZE"]))
    if is_first:
        for note in job.notes:
            print(f"podlaunch: {note}", file=sys.stderr)
    workarounds.disable_hub_kernels()
    startup.apply_patches("xla-start")
    if len(devices) > 1:
        _run_in_threads(job, devices)
        return
    try:
        job.run(xr.global_ordinal())
    except SystemExit as ending:
        if ending.code:  # a host that fails does not wait, since the agents then stop the others
            raise
    hosts.disconnect()


def join(local_rank: int, processes: int) -> list[str]:
    """Start the runtime, and return the devices that this process has to run the job on."""
    if xr.device_type() == "TPU" and not tpu.num_available_chips():
        raise InputError("this host shows no TPU chips. Recreate the stack, or set `environment: xla-cpu`.")
    if folder := os.environ.get("XLA_PERSISTENT_CACHE_PATH"):
        cache = Path(folder, str(local_rank))  # two processes cannot write to one cache
        cache.mkdir(parents=True, exist_ok=True)
        # What cannot be loaded would only fill the disk, and cost a warning for each program in the next attempt.
        xr.initialize_cache(str(cache), readonly=torch_xla.__version__.startswith(_VERSION_WITH_BROKEN_CACHE))
    is_spmd = os.environ[MODE_VARIABLE] == SPMD
    if is_spmd:
        xr.use_spmd()
    else:
        pjrt.initialize_multiprocess(local_rank, processes)
    count, expected = xr.global_runtime_device_count(), int(os.environ[DEVICES_VARIABLE])
    if count != expected:
        raise InputError(
            f"XLA finds {count} {xr.device_type()} devices, and the stack should have {expected}. Check that it lists "
            "every host of the pod, and that no TPU_* variable in `env` hides a chip."
        )
    if not is_spmd:
        return list(xm.get_xla_supported_devices())
    hosts.connect()
    return ["SPMD"]


def _run_in_threads(job: program.Program, devices: list[str]) -> None:
    """Run the job in a thread for each device, and exit as soon as one thread fails.

    A v2 or v3 chip is two devices of one process. torch_xla's own runner hides one's failure while the other waits.
    """
    startup.apply_patches("xla-threads")
    outcomes: queue.Queue[BaseException | None] = queue.Queue()

    def run(device: str) -> None:
        try:
            torch_xla._XLAC._xla_set_default_device(device)
            job.run(xr.global_ordinal())
        except BaseException as error:
            outcomes.put(None if isinstance(error, SystemExit) and not error.code else error)
        else:
            outcomes.put(None)

    for device in devices:
        threading.Thread(target=run, args=(device,), daemon=True).start()
    for _ in devices:
        if error := outcomes.get():
            code = error.code if isinstance(error, SystemExit) else None
            if not isinstance(code, int):
                sys.excepthook(type(error), error, error.__traceback__)
            sys.stdout.flush()
            os._exit(code if isinstance(code, int) else 1)  # an orderly exit would wait for the other device


if __name__ == "__main__":
    try:
        main(sys.argv[1:])
    except InputError as failure:
        print(f"error: {failure}", file=sys.stderr)
        sys.exit(2)
