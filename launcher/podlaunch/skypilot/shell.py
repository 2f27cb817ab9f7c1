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
    """Return the text of the job's script, and add to `notes` what the user should check.

    What is left of `setup` runs before every attempt, since each attempt has a fresh copy of the job's folder.
    """
    variables = {places.WORKDIR: places.WORKDIR_VARIABLE, _BASHRC: "TASK_BASHRC"} | layout.inputs | layout.outputs
    parts = {part: places.with_variables(script, variables).strip("\n") for part, script in installs.scripts.items()}
    code = {part: syntax.parse(script).code for part, script in parts.items()}
    all_code = "\n".join(code.values())

    lines = ["#!/usr/bin/env bash", *(f"export {name}={value}" for name, value in _VARIABLES.items())]
    lines += _folder_lines(layout)
    if layout.is_named_in_files or "sky_workdir" in all_code.replace(":/sky_workdir", ""):
        notes.append(f"workdir: {places.WORKDIR} is named where it cannot be replaced, so the script makes it a link")
        lines.append(f'[ -d {places.WORKDIR} -a ! -L {places.WORKDIR} ] || ln -sfn "$PWD" {places.WORKDIR}')
    rewritten_env = {name: places.value_with_variables(value, variables) for name, value in env.items()}
    lines += [f"export {name}={value}" for name, value in rewritten_env.items() if value]
    if installs.python or _NEEDS_INSTALLERS.search(all_code):
        command = f"python -m podlaunch_payload.writable_environment {installs.python}".strip()
        lines += ["", "# The locked environment has no pip and must not change, so this makes a copy with pip and uv."]
        lines += [f'activation="$({command})" || exit', 'eval "$activation"']
    lines += [f"export {name}={value}" for name, value in _SET_IF_USED.items() if name in all_code]

    # SkyPilot starts `run` in a shell that reads ~/.bashrc, so tasks pass variables on from `setup` through it.
    uses_bashrc = "TASK_BASHRC" in all_code
    if uses_bashrc:
        notes.append(
            f"setup: {_BASHRC} is replaced by $TASK_BASHRC, which is new in each attempt and read before `run`"
        )
        lines.append('export TASK_BASHRC="$LAUNCH_ATTEMPT_DIR/bashrc" && : > "$TASK_BASHRC"')

    used = " ".join([all_code, *filter(None, rewritten_env.values())])
    notes += [
        f"file_mounts: the script never names {path}. Code that opens it by that path must use ${variable} instead"
        for path, variable in (layout.inputs | layout.outputs).items()
        if variable not in used and not path.startswith(places.WORKDIR)
    ]
    for part, text in code.items():
        notes += _unsupported_notes(part, text, layout.inputs | layout.outputs, env)
    if any(command.text != ":" for command in syntax.parse(parts["setup"]).commands):
        # `( ... ) || exit` would turn off the setup's own `set -e`.
        lines += ["", "# The task's setup.", "(", parts["setup"], ")", 'status=$?; [ "$status" = 0 ] || exit "$status"']
    if uses_bashrc:
        lines.append('source "$TASK_BASHRC"')
    return "\n".join([*lines, "", parts["run"]]) + "\n"


def _folder_lines(layout: Layout) -> list[str]:
    """Return the lines that enter the workdir and export a variable for it and for each mount."""
    lines = [f"cd {shlex.quote(layout.workdir)} || exit"] if layout.workdir else []
    if layout.repository:
        url, *revision = (f'"{word}"' for word in layout.repository)
        steps = [f"git clone {url} workdir", "cd workdir", *(f"git checkout {ref}" for ref in revision)]
        lines.append(" && ".join(steps) + " || exit")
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
    # The inputs arrive as the script's arguments, and the task's own commands expect none.
    return [*lines, "set --"] if layout.inputs else lines


def _unsupported_notes(part: str, code: str, mounts: dict[str, str], env: dict[str, str]) -> list[str]:
    """Return a note for each path, variable or program that the script still uses and hosts do not have."""
    notes = [
        f"{part}: {path} is now ${variable}. Change it where the shell does not expand variables"
        for path, variable in mounts.items()
        if places.pattern_of(path).search(code)
    ]
    unknown = set(re.findall(r"SKYPILOT_\w+", code)) - {*_VARIABLES, *_SET_IF_USED, *env}
    notes += [f"{part}: {name} is not set" for name in sorted(unknown)]
    if match := re.search(r"(?m)(?:^|[(`\"';&|]) *((?:conda|mamba|sky) [a-z]+)", code):
        notes.append(f"{part}: `{match[1]}` is kept, but hosts have no {match[1].split()[0]}. Remove it")
    if match := re.search(r"~/sky_templates\S*", code):
        notes.append(f"{part}: {match[0]} comes with SkyPilot, and is not on the hosts. Copy it into the job's folder")
    return notes
