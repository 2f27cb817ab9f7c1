"""Holds the bundled payload's first attempt at step HOLD, so that a test can kill or stop it there.

torch calls `install` as it is imported, since the folder beside this file names it as a plugin.
"""

import json
import os
import sys
import time
from pathlib import Path


def install():
    from podlaunch_payload.agent.layout import own_attempt
    from podlaunch_payload.train import metrics

    report_step = metrics.report_step

    def tell_and_hold(step):
        report_step(step)
        if step != int(os.environ["HOLD"]):
            return
        logged = Path(os.environ["LAUNCH_METRICS"])  # only rank 0 writes it
        records = map(json.loads, logged.read_text().splitlines() if logged.exists() else ())
        seen = {
            "pid": os.getpid(),
            "losses": {record["step"]: record["loss"] for record in records if "loss" in record},
            "gpu_bytes": sys.modules["torch"].cuda.max_memory_allocated(),
        }
        attempt = os.environ["LAUNCH_ATTEMPT"]
        (draft := Path(os.environ["SIGNALS"], f".draft-{os.getpid()}")).write_text(json.dumps(seen))
        draft.rename(draft.with_name(f"attempt-{attempt}"))
        while attempt == "1" and not own_attempt().hold.exists():  # the agent makes that file for a last save
            time.sleep(0.05)

    metrics.report_step = tell_and_hold
