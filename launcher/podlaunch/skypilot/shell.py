"""Writes the script that does what a task's `setup` and `run` did."""

import re
import shlex
from dataclasses import dataclass, field

from podlaunch.skypilot import places, syntax
from podlaunch.skypilot.installs import Installs

_COUNT_GPUS = "$(nvidia-smi -L 2>/dev/null | grep -c '^GPU' || true)"
_VARIABLES = {
    "SKYPILOT_NODE_RANK": '"$LAUNCH_WORKER"',
    "SKYPILOT_NUM_NODES": '"$LAUNCH_NUM_WORKERS"',
    "SKYPILOT_NODE_IPS": '"$(tr , \'\\n\' <<<"$LAUNCH_HOSTS")"',
    "SKYPILOT_NUM_GPUS_PER_NODE": f'"{_COUNT_GPUS}"',
    "SKYPILOT_TASK_ID": '"$LAUNCH_RUN_ID"',
}
_SET_IF_USED = {
    "SKYPILOT_SETUP_NODE_RANK": '"$SKYPILOT_NODE_RANK"',
    "SKYPILOT_SETUP_NODE_IPS": '"$SKYPILOT_NODE_IPS"',
    "SKYPILOT_SETUP_NUM_GPUS_PER_NODE": '"$SKYPILOT_NUM_GPUS_PER_NODE"',
    "SKYPILOT_CLUSTER_NAME": '"$LAUNCH_RUN"',
    "CONDA_PREFIX": '"$VIRTUAL_ENV"',
}
_BASHRC = "~/.bashrc"
_NEEDS_INSTALLERS = re.compile(r"(?<![\w./-])(pip3?|uvx?) +[\w-]|CONDA_PREFIX|VIRTUAL_ENV")


@dataclass
class Layout:
    """Where the task's files are on a host. Values are words for the shell."""

    workdir: str = ""  # below the job's folder
    repository: list[str] = field(default_factory=list)  # the URL and the revision of a workdir that is cloned
    inputs: dict[str, str] = field(default_factory=dict)  # the variable for each mounted path, `$1` first
    outputs: dict[str, str] = field(default_factory=dict)  # the same for the mounted buckets that the task writes
    is_named_in_files: bool = False  # whether the task's own files mention ~/sky_workdir


def run_script(installs: Installs, layout: Layout, env: dict[str, str], notes: list[str]) -> str:
    """What is left of `setup` runs before every attempt, since each has a fresh copy of the folder."""
    variables = {places.WORKDIR: places.WORKDIR_VARIABLE, _BASHRC: "TASK_BASHRC"} | layout.inputs | layout.outputs
    parts = {part: places.with_variables(script, variables).strip("\n") for part, script in installs.scripts.items()}
    code = {part: syntax.parse(script).code for part, script in parts.items()}
    everything = "\n".join(code.values())

    head = ["#!/usr/bin/env bash", *(f"export {name}={value}" for name, value in _VARIABLES.items())]
    head += _folders(layout)
    if layout.is_named_in_files or "sky_workdir" in re.sub(
        r":/sky_workdir|\$\{?" + places.WORKDIR_VARIABLE, "", everything
    ):
        notes.append(f"workdir: {places.WORKDIR} is named where it cannot be replaced, so the script makes it a link")
        head.append(f'[ -d {places.WORKDIR} -a ! -L {places.WORKDIR} ] || ln -sfn "$PWD" {places.WORKDIR}')
    moved = {name: places.value_with_variables(value, variables) for name, value in env.items()}
    head += [f"export {name}={value}" for name, value in moved.items() if value]
    if installs.python or _NEEDS_INSTALLERS.search(everything):
        making = f"python -m podlaunch_payload.writable_environment {installs.python}".strip()
        head += ["", "# The locked environment has no pip and must not change, so this makes a copy with pip and uv."]
        head += [f'activation="$({making})" || exit', 'eval "$activation"']
    head += [f"export {name}={value}" for name, value in _SET_IF_USED.items() if name in everything]

    # SkyPilot starts `run` in a shell that reads ~/.bashrc, so tasks pass variables on from `setup` through it.
    uses_bashrc = "TASK_BASHRC" in everything
    if uses_bashrc:
        notes.append(f"setup: {_BASHRC} is a file of the attempt's own, at $TASK_BASHRC, which is read before `run`")
        head.append('export TASK_BASHRC="$LAUNCH_ATTEMPT_DIR/bashrc" && : > "$TASK_BASHRC"')

    used = " ".join([everything, *filter(None, moved.values())])
    notes += [
        f"file_mounts: the script never names {path}. Code that opens it by that path must use ${variable} instead"
        for path, variable in (layout.inputs | layout.outputs).items()
        if variable not in used and not path.startswith(places.WORKDIR)
    ]
    for part, text in code.items():
        notes += _left_over(part, text, layout.inputs | layout.outputs, env)
    if any(command.text != ":" for command in syntax.parse(parts["setup"]).commands):
        # `( ... ) || exit` would turn off the setup's own `set -e`.
        head += ["", "# The task's setup.", "(", parts["setup"], ")", 'status=$?; [ "$status" = 0 ] || exit "$status"']
    return "\n".join([*head, *['source "$TASK_BASHRC"'] * uses_bashrc, "", parts["run"]]) + "\n"


def _folders(layout: Layout) -> list[str]:
    lines = [f"cd {shlex.quote(layout.workdir)} || exit"] if layout.workdir else []
    if layout.repository:
        url, *revision = (f'"{word}"' for word in layout.repository)
        lines.append(
            f"git clone {url} workdir && cd workdir{''.join(f' && git checkout {r}' for r in revision)} || exit"
        )
    lines.append(f'export {places.WORKDIR_VARIABLE}="$PWD"')
    lines += [f'export {variable}="${{{number}}}"' for number, variable in enumerate(layout.inputs.values(), 1)]
    for variable in layout.outputs.values():
        folder = variable.removeprefix("OUTPUT_").lower()
        lines.append(f'export {variable}="$LAUNCH_OUTPUT_DIR/{folder}" && mkdir -p "${variable}"')
    # A mount inside the workdir is also reached by a relative path.
    for path, variable in (layout.inputs | layout.outputs).items():
        if path.startswith(f"{places.WORKDIR}/"):
            link = shlex.quote(path.removeprefix(f"{places.WORKDIR}/"))
            lines.append(f'mkdir -p "$(dirname {link})" && rm -rf {link} && ln -s "${variable}" {link}')
    return [*lines, "set --"] if layout.inputs else lines


def _left_over(part: str, code: str, mounts: dict[str, str], env: dict[str, str]) -> list[str]:
    """Notes on what a script still names that a host does not have."""
    notes = [
        f"{part}: {path} is now ${variable}. Change it where the shell does not expand variables"
        for path, variable in mounts.items()
        if places.pattern_of(path).search(code)
    ]
    unknown = set(re.findall(r"SKYPILOT_\w+", code)) - {*_VARIABLES, *_SET_IF_USED, *env}
    notes += [f"{part}: {name} is not set" for name in sorted(unknown)]
    if found := re.search(r"(?m)(?:^|[(`\"';&|]) *((?:conda|mamba|sky) [a-z]+)", code):
        notes.append(f"{part}: `{found[1]}` is kept, but hosts have no {found[1].split()[0]}. Remove it")
    if found := re.search(r"~/sky_templates\S*", code):
        notes.append(f"{part}: {found[0]} comes with SkyPilot, and is not on the hosts. Copy it into the job's folder")
    return notes
