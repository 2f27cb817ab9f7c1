"""`start SCRIPT ARGS...` or `start -m MODULE ARGS...`: frees the TPU, and runs the job as python or bash would."""

import os
import runpy
import sys

from podlaunch_payload.errors import InputError
from podlaunch_payload.helper import devices
from podlaunch_payload.train import tpu_lock
from podlaunch_payload.train.jax import PLATFORM_VARIABLE, uses_accelerator


def main(words: list[str]) -> None:
    if os.environ[PLATFORM_VARIABLE] == "tpu" and uses_accelerator(dict(os.environ)):
        tpu_lock.claim(devices.tpu_lock_file())
    if words[0].endswith(".sh"):
        os.execvp("bash", ["bash", *words])
    if words[0] == "-P":
        words = words[1:]
    else:
        sys.path.insert(0, os.getcwd() if words[0] == "-m" else os.path.dirname(os.path.abspath(words[0])))
    if words[0] == "-m":
        sys.argv = words[1:]
        runpy.run_module(words[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv = words
        runpy.run_path(os.path.abspath(words[0]), run_name="__main__")


def _exit_immediately(code: int, message: object = None) -> None:
    """Exit with no clean-up. JAX's own would wait for the other hosts to exit, while they wait for this host."""
    if message is not None:
        print(message, file=sys.stderr)
    sys.stdout.flush()
    os._exit(code)


if __name__ == "__main__":
    try:
        main(sys.argv[1:])
    except InputError as error:
        _exit_immediately(2, f"error: {error}")
    except SystemExit as ending:
        if ending.code and isinstance(ending.code, int):
            _exit_immediately(ending.code)
        elif ending.code:  # sys.exit("message")
            _exit_immediately(1, ending.code)
