"""Trains a case for each line of JSON on standard input, and answers with the ranks' exit codes.

The argument names the module whose `build` makes a case's trainer. The libraries are imported once, and each rank is a
new fork, as fresh as a restarted process. It works in the folder of its own host, which also holds its temporary files.
"""

import importlib
import json
import os
import signal
import socket
import sys
import tempfile
import traceback
from pathlib import Path

from podlaunch_payload import startup

startup.install()

cases = importlib.import_module(sys.argv[1])


def train(request, rank, port):
    host = Path(request["folder"], f"host-{rank}")
    (host / "tmp").mkdir(parents=True)
    os.chdir(host)
    tempfile.tempdir = str(host / "tmp")
    log = os.open("log", os.O_WRONLY | os.O_CREAT)
    for stream in (1, 2):
        os.dup2(log, stream)
    place = {"RANK": rank, "WORLD_SIZE": request["ranks"], "LOCAL_RANK": 0, "LOCAL_WORLD_SIZE": 1, "MASTER_PORT": port}
    os.environ.update({key: str(value) for key, value in (place | request["env"]).items()}, MASTER_ADDR="127.0.0.1")
    if request["in_attempt"]:
        Path("attempt").mkdir()
        os.environ.update(LAUNCH_ATTEMPT_DIR=str(host / "attempt"), LAUNCH_SCRATCH=str(host), LAUNCH_WORKER=str(rank))
    if Path("restored").exists():
        os.environ["LAUNCH_RESUME_FROM"] = str(next(Path("restored").absolute().iterdir()))
    trainer = cases.build(**request["case"])
    trainer.train()
    trainer.save_model("model")
    sizes = {name: getattr(trainer.args, name, None) for name in ("generation_batch_size", "steps_per_generation")}
    total = sum(weight.double().sum().item() for weight in trainer.model.parameters())
    Path("result.json").write_text(json.dumps({"logs": trainer.state.log_history, "sum": total} | sizes))
    trainer.accelerator.state.wait_for_everyone()


def start(request, rank, port):
    if pid := os.fork():
        return pid
    code = 1
    try:
        train(request, rank, port)
        code = 0
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stdout.flush()
        os._exit(code)


for line in sys.stdin:
    request = json.loads(line)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    running, codes = {start(request, rank, port) for rank in range(request["ranks"])}, []
    while running:
        pid, status = os.wait()
        running.remove(pid)
        codes.append(os.waitstatus_to_exitcode(status))
        for other in running if codes[-1] else ():
            os.kill(other, signal.SIGKILL)
    print("ended", json.dumps(codes), flush=True)
