"""`spawner PROCESSES COMMAND...`: removes a dead process's lock on the TPU, then starts the command for each chip."""

import os
import subprocess
import sys

from podlaunch_payload.errors import InputError
from podlaunch_payload.helper import devices
from podlaunch_payload.train import tpu_lock


def main(processes: int, command: list[str]) -> int:
    if os.environ.get("PJRT_DEVICE") != "CPU":
        tpu_lock.claim(devices.tpu_lock_file())
    first_rank = int(os.environ["LAUNCH_WORKER"]) * processes
    env = os.environ | {"LOCAL_WORLD_SIZE": str(processes)}
    started = [
        subprocess.Popen(command, env=env | {"RANK": str(first_rank + local), "LOCAL_RANK": str(local)})
        for local in range(processes)
    ]
    return max([abs(process.wait()) for process in started])


if __name__ == "__main__":
    try:
        sys.exit(main(int(sys.argv[1]), sys.argv[2:]))
    except InputError as error:
        sys.exit(f"error: {error}")
