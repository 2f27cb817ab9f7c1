"""What tests know of the fast trainer, scripts/counter.py."""

import hashlib
import json


def unbroken(worker, steps=6):
    weights = f"worker {worker}"
    for step in range(1, steps + 1):
        weights = hashlib.sha256(f"{weights}{step}".encode()).hexdigest()
    return weights


def assert_as_if_unbroken(launch, steps=6):
    assert [(launch.results() / f"output/weights-{worker}").read_text() for worker in (0, 1)] == [
        unbroken(0, steps),
        unbroken(1, steps),
    ]
    assert [(record["step"], record["loss"]) for record in launch.metrics()] == [
        (step, int(unbroken(0, step)[:4], 16)) for step in range(1, steps + 1)
    ]


def stopped_after_two_commits(launch, *flags, **keys):
    launch.job(env={"PLAN": json.dumps({"1:3": "pause", "1:5": "pause"})}, **keys)
    launch("run", "-d", *flags)
    launch.wait_for_commit(2)
    launch.allow("go-1:3")
    launch.wait_for_commit(4)
    assert launch.steps() == [2, 4]
    launch.heard("at-1:5-0")
    assert "continues from step 4" in launch("stop").stdout
