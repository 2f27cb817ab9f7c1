"""Tries two learning rates on one stack, and compares the runs in one report: `python sweep.py [JOB] [STACK]`."""

import sys

from podlaunch import api


def sweep(job: str = "persona", stack: str = "local") -> None:
    plan = api.plan(job, stack)
    if plan.fits is False:
        sys.exit(f"It does not fit: {'; '.join(plan.reasons)}")
    was_up = any(listed.up for listed in api.list_stacks() if listed.name == stack)
    api.up(stack, confirm=lambda proposal: print(f"Making hosts: {proposal}"))
    try:
        print("Hosts:", *(result.stdout.strip() for result in api.ssh_all(["uname", "-m"], stack)))
        names = []
        for rate in ("1e-3", "3e-3"):
            started = api.run(job, stack, overrides=[f"train.args.learning_rate={rate}"])
            ended = api.wait(started.name)
            print(f"{ended.name} {ended.state} at step {ended.step}")
            names.append(ended.name)
        print("Compare them in", api.write_report(names))
    finally:
        if not was_up:
            api.down(stack)  # it refuses while a run is live


if __name__ == "__main__":
    sweep(*sys.argv[1:])
