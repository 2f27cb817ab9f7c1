"""Trains one of `trl_cases` for each line of JSON on standard input, and answers with the ranks' exit codes.

The libraries are imported once, and each rank is a new fork, as fresh as a restarted process. It works in the folder of
its own host, which also holds its temporary files.
"""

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

import deepspeed  # noqa: E402, F401
import transformers.models.llama.modeling_llama  # noqa: E402, F401
import trl  # noqa: E402
import trl_cases  # noqa: E402

for name in ("SFT", "DPO", "KTO", "GRPO", "RLOO", "Distillation"):
    getattr(trl, f"{name}Trainer", None)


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
    if Path("restored").exists():
        os.environ["LAUNCH_RESUME_FROM"] = str(next(Path("restored").absolute().iterdir()))
    trainer = trl_cases.build(**request["case"])
    trainer.train()
    trainer.save_model("model")
    sizes = {name: getattr(trainer.args, name, None) for name in ("generation_batch_size", "steps_per_generation")}
    Path("result.json").write_text(json.dumps({"logs": trainer.state.log_history} | sizes))
    trainer.accelerator.wait_for_everyone()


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
