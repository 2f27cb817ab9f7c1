"""What `run`, `resume` and `attach` print while a run goes on, and when it has ended."""

from __future__ import annotations

import os
from pathlib import Path

from podlaunch import api
from podlaunch.cli import cloud_prompts, output

DETACHED = 130


def watch(started: api.RunStatus, reporter: output.Reporter, detach: bool, as_json: bool, yes: bool = False) -> int:
    """Follow a run to its end, unless `detach`, and return the exit code. With `yes`, no question is asked."""
    name = started.name
    hint = f"`launch attach {name}` watches it, and `launch stop {name}` ends it."
    if detach:
        output.as_json(started) if as_json else output.line(f"Run {name} is started. {hint}")
        return 0
    try:
        ended = wait(name, reporter, output.can_redraw() and not as_json)
    except KeyboardInterrupt:
        output.note(f"\nDetached: run {name} goes on. {hint}")
        return DETACHED
    if as_json:
        output.as_json(ended)
    if ended.state == "failed":
        output.error(f"run {name} failed: {ended.message}")
    elif ended.message:
        output.note(ended.message)
    (output.note if as_json or ended.exit_code else output.line)(closing_line(ended))
    if started.exit_code is None:  # else it had ended before, and the stack may have other uses by now
        cloud_prompts.offer_to_take_down(ended, reporter, is_unattended=yes)
    return ended.exit_code or 0


def wait(name: str, reporter: output.Reporter, is_live: bool) -> api.RunStatus:
    if not is_live:
        return api.wait(name, report=reporter)
    from podlaunch.cli.live import LiveView  # slow to import

    with LiveView(name, reporter) as view:
        return api.wait(name, report=view)


def closing_line(ended: api.RunStatus, reads_store: bool = True) -> str:
    name, results = ended.name, Path(ended.results)
    shown = os.path.relpath(results) if results.is_relative_to(Path.cwd()) else results
    if ended.state == "succeeded":
        ask = (
            f' Ask its model with `launch generate {name} "QUESTION"`.'
            if (results / "model/tokenizer_config.json").exists()
            else ""
        )
        return f"Run {name} succeeded. Its results are in {shown}.{ask}"
    if ended.taken_over_by:
        return f"This machine's attempt of run {name} has ended. Its logs are in {shown}/logs."
    try:
        steps = [checkpoint.step for checkpoint in api.checkpoints(name)] if reads_store else []
        again = f"continues from step {steps[-1]}" if steps else "starts it again, with the same code and settings"
        again = again if reads_store else "continues from its newest checkpoint, if it has one"
    except (api.LaunchError, api.InputError, OSError):
        again = "continues it, once its store can be read"
    stopped = f"Run {name} is stopped. " if ended.state == "stopped" else ""
    return f"{stopped}Its logs are in {shown}/logs. `launch resume {name}` {again}."
