"""A whole task file, as the files of a project."""

import os
import re
import shlex
import unicodedata
from dataclasses import dataclass
from pathlib import Path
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
_WHY_NOT = {
    "service": "podlaunch runs jobs, and has no replicas or load balancer",
    "volumes": "no volume is mounted. Use `inputs`, and write to $LAUNCH_OUTPUT_DIR",
}


class Task(Section):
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
    """`stack` is None if no stack has such hosts."""

    files: dict[str, str]
    stack: str | None
    notes: list[str]


def convert(path: Path, root: Path) -> Conversion:
    """`root` is to be the job's folder."""
    notes: list[str] = []
    source = _only_task(path, notes)
    document = Document(path, _is_text).load(source)
    # Only YAML's own types tell a variable without a value from an empty one.
    typed = Document(path).load(source).data
    for key in ("envs", "secrets"):
        given = typed.get(key) or {}
        is_list_of_names = (
            key == "secrets" and isinstance(given, list) and all(str(each).isidentifier() for each in given)
        )
        if not is_list_of_names and (
            not isinstance(given, dict) or any(isinstance(v, dict | list) for v in given.values())
        ):
            raise document.error((key,), "write each as `NAME: value` on a line of its own.")  # a value is never echoed
    task = document.validate(Task)
    unset = [name for name, value in (typed.get("envs") or {}).items() if value is None]
    notes += [f"{name}: {_WHY_NOT.get(name, 'podlaunch has no such setting')}" for name in task.model_extra or ()]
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
    Document(path, data=(job := {key: value for key, value in job.items() if value})).validate(Job)
    files[JOB_FILE] = yamlfile.dump(job)
    if config := _stack(task, notes):
        files[f"stacks/Pulumi.sky-{name}.yaml"] = yamlfile.dump({"config": config})
    return Conversion(files, f"sky-{name}" if config else None, list(dict.fromkeys(notes)))


def _only_task(path: Path, notes: list[str]) -> str:
    """Returns the text of the file's one task. Raises InputError for a pipeline of several."""
    content, next_line = text.read_small(path), 1
    tasks: list[tuple[str, str]] = []  # each one's name and text
    header: dict[str, Any] = {}
    parts = _DOCUMENT_START.split(content)
    for part in parts if len(parts) > 1 else ():
        line, next_line = next_line, next_line + part.count("\n")
        source = "\n" * (line - 1) + part  # so that errors name the file's own lines
        if not re.sub(r"(?m)#.*|^---|^\.\.\.|^%.*", "", part).strip():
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
    """Fills in the layout's workdir, and returns the folder of this machine in which the scripts start."""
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
    """Whether any of the code or settings in the folder has SkyPilot's path for it."""
    try:
        paths = [folder / name for name in code.select(folder) if name.endswith(_CODE_FILES)]
        contents = (path.read_bytes() for path in paths)
        # Task files do not count: they are not run.
        return any(b"sky_workdir" in content and not re.search(rb'(?m)^run:|"run":', content) for content in contents)
    except (InputError, OSError):  # `launch run` says what is wrong with the folder
        return False


def _environment(lines: list[str], files: dict[str, str]) -> dict[str, Any]:
    """The job's keys for these lines of a requirements file. Lines that no key can hold get a file, in `files`."""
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
    """SkyPilot asks for a variable without a value at launch, which is what a secret is here."""
    hidden = [name for name in task.envs if name in unset or secret_names.is_secret(name)]
    secrets = list(dict.fromkeys([*task.secrets, *hidden]))
    if secrets:
        notes.append(f"secrets: no value is copied. Export {', '.join(secrets)} before `launch run`")
    return {"env": {name: value for name, value in task.envs.items() if name not in secrets}, "secrets": secrets}


def _mounts(task: Task, root: Path, layout: shell.Layout, notes: list[str]) -> dict[str, str]:
    """Fills in the layout's inputs and outputs, and returns the job's `inputs`."""

    def expanded(value: str) -> str:
        return re.sub(r"\$\{?(\w+)\}?", lambda name: task.envs.get(name[1], name[0]), value)

    inputs: dict[str, str] = {}
    keys: list[str] = []
    for written, mount in task.file_mounts.items():
        settings = mount if isinstance(mount, dict) else {"source": mount, "mode": "COPY"}
        source, place = settings.get("source") or "", _on_host(expanded(written))
        if not isinstance(source, str) or re.match(r"(?!s3:|gs:)\w+://", expanded(source)) or not place.strip("/~"):
            notes.append(f"file_mounts: {written} is left out: an input is one local path, or in S3 or Cloud Storage")
            continue
        key = re.sub(r"^(?=\d|output_dir$)|\W+", "_", Path(place).name.lower(), flags=re.ASCII) or "input"
        keys.append(key := key + f"_{len(keys)}" * (key in keys))
        if source := expanded(source):
            is_placed = "://" in source or source.startswith(("/", "~"))
            inputs[key] = source if is_placed else os.path.relpath(source, root)
            layout.inputs[place] = f"INPUT_{key.upper()}"
            kept = "; what is written there is not kept" * (str(settings.get("mode", "MOUNT")).upper() != "COPY")
            note = f"{written} is a copy at $INPUT_{key.upper()}, which takes its place in the script{kept}"
        else:
            layout.outputs[place] = f"OUTPUT_{key.upper()}"
            note = (
                f"{written} is not the bucket but $LAUNCH_OUTPUT_DIR/{key}, which starts empty on each host in each "
                "attempt, and is collected. To read what the bucket holds, put its URL under `inputs`"
            )
        unused = sorted(settings.keys() - {"source", "mode"})
        notes.append(f"file_mounts: {note}" + f". Its {', '.join(unused)} settings are not used" * bool(unused))
    return inputs


def _on_host(place: str) -> str:
    """Spells a mount's path with `~/` for the home folder. SkyPilot takes a relative path to be in the workdir."""
    place = re.sub(r"^\$\{?HOME\}?/", "~/", place)
    return os.path.normpath(place if place.startswith(("/", "~")) else f"{places.WORKDIR}/{place}")
