"""Converts a SkyPilot task file into the files of a podlaunch project."""

import os
import re
import shlex
import unicodedata
from dataclasses import dataclass
from pathlib import Path
from string import Template
from typing import Any

import pydantic

from podlaunch.deploy import code
from podlaunch.errors import InputError
from podlaunch.skypilot import installs, places, resources, shell
from podlaunch.spec import secret_names
from podlaunch.spec.job import Job
from podlaunch.spec.jobfile import JOB_FILE
from podlaunch_payload import text, yamlfile
from podlaunch_payload.yamlfile import Document, KeyPath, Section

RUN_FILE = "launch-run.sh"
REQUIREMENTS_FILE = "launch-requirements.txt"

# YAML allows these three dashes nowhere but between documents.
_DOCUMENT_START = re.compile(r"(?m)^(?=---(?:\s|$))")
_HEADER_KEYS = {"name", "execution", "primary_tasks", "termination_delay"}
_CODE_FILES = (".py", ".sh", ".yaml", ".yml", ".json", ".toml")
_UNSUPPORTED = {
    "service": "podlaunch runs jobs, and has no replicas or load balancer",
    "volumes": "no volume is mounted. Use `inputs`, and write to $LAUNCH_OUTPUT_DIR",
}


class Task(Section):
    """The keys of a SkyPilot task that can be converted. Other keys are accepted, and each gets a note."""

    model_config = pydantic.ConfigDict(extra="allow")

    name: str = ""
    workdir: str | dict[str, Any] = ""
    num_nodes: pydantic.PositiveInt = 1
    resources: dict[str, Any] = {}
    envs: dict[str, str] = {}
    secrets: dict[str, str] | list[str] = {}
    file_mounts: dict[str, str | dict[str, Any]] = {}
    setup: str = ""
    run: str


@dataclass(frozen=True)
class Conversion:
    """The files to write, the new stack's name (None if no host matches the task), and notes for the user."""

    files: dict[str, str]
    stack: str | None
    notes: list[str]


def convert(path: Path, root: Path) -> Conversion:
    """Convert the task file at `path` for a job whose folder is `root`. Nothing is written."""
    notes: list[str] = []
    source = _only_task(path, notes)
    document = Document(path, _is_text).load(source)
    # Only YAML's own types tell a variable without a value from an empty one.
    typed = Document(path).load(source).data
    _check_variables(document, typed)
    task = document.validate(Task)
    unset = [name for name, value in (typed.get("envs") or {}).items() if value is None]
    notes += [f"{name}: {_UNSUPPORTED.get(name, 'podlaunch has no such setting')}" for name in task.model_extra or ()]
    unaccented = unicodedata.normalize("NFKD", task.name or path.stem).encode("ascii", "ignore").decode()
    name = re.sub(r"[^a-z0-9]+", "-", unaccented.lower()).strip("-")[:40] or "task"
    root, layout = root.resolve(), shell.Layout()
    workdir = _workdir(task, root, layout, notes)
    variables = _variables(task, unset, notes)
    scripts = {"setup": task.setup, "run": task.run}
    moved = installs.move_installs(scripts, root, workdir, variables["env"], notes)
    inputs = _mounts(task, root, layout, notes)
    files = {RUN_FILE: shell.run_script(moved, layout, variables["env"], notes)}
    job = {
        "name": name,
        "engine": "plain",
        **_environment(moved.lines, files),
        "apt": list(dict.fromkeys(moved.apt)),
        **variables,
        "script": RUN_FILE,
        "args": [f"{{{key}}}" for key in inputs],
        "inputs": inputs,
    }
    job = {key: value for key, value in job.items() if value}
    Document(path, data=job).validate(Job)
    files[JOB_FILE] = yamlfile.dump(job)
    if config := _stack(task, notes):
        files[f"stacks/Pulumi.sky-{name}.yaml"] = yamlfile.dump({"config": config})
    return Conversion(files, f"sky-{name}" if config else None, list(dict.fromkeys(notes)))


def _check_variables(document: Document, typed: dict[str, Any]) -> None:
    """Reject malformed `envs` and `secrets` before validation does, since its errors would show their values."""
    for key in ("envs", "secrets"):
        given = typed.get(key) or {}
        if isinstance(given, dict):
            is_valid = not any(isinstance(value, dict | list) for value in given.values())
        else:
            is_valid = key == "secrets" and isinstance(given, list) and all(str(name).isidentifier() for name in given)
        if not is_valid:
            raise document.error((key,), "write each as `NAME: value` on a line of its own.")


def _only_task(path: Path, notes: list[str]) -> str:
    """Return the text of the file's one task. Raise InputError for a pipeline of several tasks."""
    content, next_line = text.read_small(path), 1
    tasks: list[tuple[str, str]] = []  # each one's name and text
    header: dict[str, Any] = {}
    parts = _DOCUMENT_START.split(content)
    if len(parts) == 1:
        return content
    for part in parts:
        line, next_line = next_line, next_line + part.count("\n")
        source = "\n" * (line - 1) + part  # so that errors name the file's own lines
        if not re.sub(r"(?m)#.*|^---|^\.\.\.|^%.*", "", part).strip():  # only comments and markers
            continue
        data = Document(path, _is_text).load(source).data
        if not tasks and not header and data.keys() <= _HEADER_KEYS:
            header = data
        else:
            tasks.append((f"{data.get('name') or 'unnamed'} (line {line})", source))
    if len(tasks) > 1:
        is_parallel = header.get("execution") == "parallel"
        kind, order = ("job group", "side by side on stacks of their own") if is_parallel else ("pipeline", "in order")
        raise InputError(
            f"{path} is a SkyPilot {kind} of {len(tasks)} tasks: {', '.join(name for name, _ in tasks)}. A podlaunch "
            "job is one task. Save each task as a file of its own, convert each into its own folder with "
            f"`launch init --from FILE DIR`, and run them {order}. Pass results on through `inputs`."
        )
    if header and tasks:
        notes.append(f"{', '.join(header)}: the pipeline has one task, so its own settings are left out")
    return tasks[0][1] if tasks else content


def _workdir(task: Task, root: Path, layout: shell.Layout, notes: list[str]) -> Path:
    """Fill in the layout's workdir, and return the local folder in which the scripts start."""
    if isinstance(task.workdir, dict):
        layout.repository = [str(task.workdir[key]) for key in ("url", "ref") if task.workdir.get(key)]
        notes.append("workdir: the script clones it in every attempt, so the hosts need git and access to it")
        return root / "workdir"
    workdir = Path(os.path.expanduser(task.workdir)).resolve() if task.workdir else root
    if not workdir.is_relative_to(root):
        notes.append(f"workdir: the job's own folder is what is sent. Put the code in {root}")
        return root
    layout.workdir = "" if workdir == root else str(workdir.relative_to(root))
    layout.is_named_in_files = bool(task.workdir) and _names_workdir(workdir)
    return workdir


def _names_workdir(folder: Path) -> bool:
    """Return whether any code or settings file in the folder mentions SkyPilot's workdir path."""
    try:
        paths = [folder / name for name in code.select(folder) if name.endswith(_CODE_FILES)]
        contents = (path.read_bytes() for path in paths)
        # Task files do not count: they are not run.
        return any(b"sky_workdir" in content and not re.search(rb'(?m)^run:|"run":', content) for content in contents)
    except (InputError, OSError):  # `launch run` says what is wrong with the folder
        return False


def _environment(lines: list[str], files: dict[str, str]) -> dict[str, Any]:
    """Return the job's keys for these requirement lines. If the keys cannot hold them, add a file to `files`."""
    included = [shlex.split(line)[1] for line in lines if line.startswith("-r ")]
    named = [line for line in lines if not line.startswith(("-", ".")) and " --" not in line]
    if len(included) <= 1 and len(included) + len(named) == len(lines):
        # A name without a dot or a slash would be taken for a bundled environment.
        file = next((name if "." in name else f"./{name}" for name in included), "minimal")
        return {"environment": file, "requirements": named}
    files[REQUIREMENTS_FILE] = "".join(f"{line}\n" for line in lines)
    return {"environment": REQUIREMENTS_FILE}


def _is_text(keys: KeyPath) -> bool:
    return bool(keys) and keys[0] != "num_nodes"


def _stack(task: Task, notes: list[str]) -> dict[str, Any] | None:
    try:
        return resources.stack_of(task.resources, task.num_nodes, notes)
    except pydantic.ValidationError as error:
        problem = error.errors()[0]["msg"].removeprefix("Value error, ")
    except (resources.UnmatchedError, ValueError, InputError) as error:
        problem = str(error)
    notes.append(f"resources: {problem.rstrip('.')}. No stack is written; `launch stacks` lists the bundled ones")
    return None


def _variables(task: Task, unset: list[str], notes: list[str]) -> dict[str, Any]:
    """Return the job's `env` and `secrets`.

    SkyPilot asks for a variable without a value at launch, so such a variable becomes a secret.
    """
    hidden = [name for name in task.envs if name in unset or secret_names.is_secret(name)]
    secrets = list(dict.fromkeys([*task.secrets, *hidden]))
    if secrets:
        notes.append(f"secrets: no value is copied. Export {', '.join(secrets)} before `launch run`")
    return {"env": {name: value for name, value in task.envs.items() if name not in secrets}, "secrets": secrets}


def _mounts(task: Task, root: Path, layout: shell.Layout, notes: list[str]) -> dict[str, str]:
    """Fill in the layout's inputs and outputs, and return the job's `inputs`."""

    def expanded(value: str) -> str:
        return Template(value).safe_substitute(task.envs)

    inputs: dict[str, str] = {}
    keys: list[str] = []
    for written, mount in task.file_mounts.items():
        settings = mount if isinstance(mount, dict) else {"source": mount, "mode": "COPY"}
        source, host_path = settings.get("source") or "", _on_host(expanded(written))
        if not isinstance(source, str) or re.match(r"(?!s3:|gs:)\w+://", expanded(source)) or not host_path.strip("/~"):
            notes.append(f"file_mounts: {written} is left out: an input is one local path, or in S3 or Cloud Storage")
            continue
        # The key is also part of a variable's name, so it holds only letters, digits and underscores.
        key = re.sub(r"^(?=\d|output_dir$)|\W+", "_", Path(host_path).name.lower(), flags=re.ASCII) or "input"
        if key in keys:
            key += f"_{len(keys)}"
        keys.append(key)
        if source := expanded(source):
            is_absolute = "://" in source or source.startswith(("/", "~"))
            inputs[key] = source if is_absolute else os.path.relpath(source, root)
            layout.inputs[host_path] = f"INPUT_{key.upper()}"
            note = f"{written} is a copy at $INPUT_{key.upper()}, which takes its place in the script"
            if str(settings.get("mode", "MOUNT")).upper() != "COPY":
                note += "; what is written there is not kept"
        else:
            layout.outputs[host_path] = f"OUTPUT_{key.upper()}"
            note = (
                f"{written} is not the bucket but $LAUNCH_OUTPUT_DIR/{key}, which starts empty on each host in each "
                "attempt, and is collected. To read what the bucket holds, put its URL under `inputs`"
            )
        if unused := sorted(settings.keys() - {"source", "mode"}):
            note += f". Its {', '.join(unused)} settings are not used"
        notes.append(f"file_mounts: {note}")
    return inputs


def _on_host(path: str) -> str:
    """Return a mount's path with `~/` for the home folder. In SkyPilot a relative path is inside the workdir."""
    path = re.sub(r"^\$\{?HOME\}?/", "~/", path)
    return os.path.normpath(path if path.startswith(("/", "~")) else f"{places.WORKDIR}/{path}")
