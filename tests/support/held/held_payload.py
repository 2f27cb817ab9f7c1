"""Holds the bundled payload's first attempt at step HOLD, so that a test can kill it there.

torch calls `install` as it is imported, since the folder beside this file names it as a plugin.
"""

import json
import os
import signal
import sys
from pathlib import Path


def install():
    from podlaunch_payload.train import metrics

    report_step = metrics.report_step

    def tell_and_hold(step):
        report_step(step)
        if step != int(os.environ["HOLD"]):
            return
        records = map(json.loads, Path(os.environ["LAUNCH_METRICS"]).read_text().splitlines())
        seen = {
            "pid": os.getpid(),
            "losses": {record["step"]: record["loss"] for record in records if "loss" in record},
            "gpu_bytes": sys.modules["torch"].cuda.max_memory_allocated(),
        }
        attempt = os.environ["LAUNCH_ATTEMPT"]
        (draft := Path(os.environ["SIGNALS"], ".draft")).write_text(json.dumps(seen))
        draft.rename(draft.with_name(f"attempt-{attempt}"))
        while attempt == "1":
            signal.pause()

    metrics.report_step = tell_and_hold
