"""Finds and reads a job, and checks all that can be checked without a host."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from podlaunch import paths
from podlaunch.errors import InputError, nearest
from podlaunch.spec import environment
from podlaunch.spec.job import Job
from podlaunch_payload import locations, text
from podlaunch_payload.train import recipe
from podlaunch_payload.train.data.formats import files
from podlaunch_payload.yamlfile import Document, KeyPath

JOB_FILE = "launch.yaml"
DEFAULT_RECIPE = "persona"
PLACEHOLDER = re.compile(r"(?<!\$)\{([A-Za-z_]\w*)\}")
_PATH_KEYS = re.compile(
    r"environment|inputs\.[^.]+|checkpoints\.store"
    r"|train\.(model|data|data\.path|data\.eval|strategy\.deepspeed|args\.chat_template_path)"
)
_TEXT_KEYS = (
    "name",
    "env",
    "args",
    "setup",
    "script",
    "module",
    "environment",
    "inputs",
    "outputs",
    "secrets",
)


@dataclass(frozen=True)
class JobFile:
    """`job` has absolute paths, but for `script` and `outputs`, which are relative to `folder`."""

    job: Job
    document: Document
    overrides: list[str]  # with absolute paths, so that they can be applied again from anywhere

    @property
    def folder(self) -> Path:
        return self.document.path.parent.resolve()


def recipes() -> dict[str, Path]:
    return {path.parent.name: path for path in (paths.payload() / "recipes").glob(f"*/{JOB_FILE}")}


def find_job(given: str | Path | None, default_recipe: str = DEFAULT_RECIPE) -> Path:
    if given is None:
        return Path(JOB_FILE) if Path(JOB_FILE).exists() else find_job(default_recipe)
    path = Path(given).expanduser()
    if path.is_dir() and ((path / JOB_FILE).exists() or str(given) not in recipes()):
        return path / JOB_FILE
    if path.is_file():
        return path
    if str(given) in recipes():
        return recipes()[str(given)]
    if path.suffix or len(path.parts) > 1:
        raise InputError(text.missing_path(path))
    choices = [*recipes(), *(found.name for found in Path().glob("*.y*ml"))]
    raise InputError(f"'{given}' is neither a job file nor a bundled recipe. {nearest(str(given), choices)}")


def load_job(path: Path, overrides: Sequence[str] = (), check_rows: bool = True) -> JobFile:
    return _settle(Document(path, _is_text).load(), overrides, check_rows)


def amend_job(path: Path, fields: dict[str, Any], overrides: Sequence[str]) -> JobFile:
    """A job as a run has stored it, with changes. `path` only says where it lay."""
    return _settle(Document(path, _is_text, fields), overrides)


def override_job(path: Path, fields: dict[str, Any], overrides: Sequence[str]) -> Job:
    """As `amend_job`, without looking at any file."""
    return _overridden(Document(path, _is_text, fields), overrides)


def _overridden(document: Document, overrides: Sequence[str]) -> Job:
    for assignment in overrides:
        document.override(assignment, Job)
    return document.validate(Job)


def _settle(document: Document, overrides: Sequence[str], check_rows: bool = True) -> JobFile:
    overrides = [each for assignment in overrides for each in _with_paths_anchored(assignment, document.path)]
    job = _overridden(document, overrides)
    _check_one_program(job, document)
    _check_placeholders(job, document)
    if script := setup_script(job.setup or ""):
        _existing(script, ("setup",), document)
    settled: dict[str, Any] = {
        "environment": _locate_environment(job.environment, document),
        "inputs": {name: _place(value, ("inputs", name), document, _existing) for name, value in job.inputs.items()},
    }
    if job.script:
        settled["script"] = _locate_script(job.script, document)
    if job.checkpoints.store:
        store = _place(job.checkpoints.store, ("checkpoints", "store"), document, _local)
        settled["checkpoints"] = job.checkpoints.model_copy(update={"store": store})
    if job.train:
        pinned = not recipe.is_local(settled["environment"] or "")
        settled["train"] = recipe.settle(job.train, document, check_arguments=pinned, check_rows=check_rows)
    for name in job.env.keys() & job.secrets:
        raise document.error(("env", name), "is also under `secrets`, whose values are never written. Remove it here.")
    return JobFile(job.model_copy(update=settled), document, overrides)


def _with_paths_anchored(assignment: str, job_file: Path) -> Iterator[str]:
    """A path inside a mapping gets an assignment of its own."""
    yield _anchored(assignment, job_file.parent)
    if assignment.partition("=")[2].lstrip().startswith("{"):
        (alone := Document(job_file, _is_text, {})).override(assignment, Job)
        for inner in _assignments(alone.data):
            if (anchored := _anchored(inner, job_file.parent)) != inner:
                yield anchored


def _assignments(section: dict[str, Any]) -> Iterator[str]:
    for key, value in section.items():
        if isinstance(value, dict):
            yield from (f"{key}.{inner}" for inner in _assignments(value))
        elif isinstance(value, str):
            yield f"{key}={value}"


def _anchored(assignment: str, job_folder: Path) -> str:
    """A path typed on the command line starts at the current folder. One that is only beside the job is found too."""
    key, _, value = assignment.partition("=")
    if not _PATH_KEYS.fullmatch(key.strip()) or not value or "://" in value:
        return assignment
    if key.strip() == "environment" and environment.is_named(value):
        return assignment
    places = [os.path.abspath(folder / os.path.expanduser(value)) for folder in (Path(), job_folder)]
    found = next(filter(os.path.exists, places), None)
    is_surely_path = key.strip().startswith(("inputs.", "checkpoints.")) or files.reader_of(value)
    return f"{key}={found or places[0]}" if found or is_surely_path else assignment


def setup_script(setup: str) -> str | None:
    """The job's own file that a `setup` line starts with, if it does."""
    first = re.match(r"\s*(\./[\w./+-]+|\w[\w./+-]*\.sh)(?![^\s;&|])", setup)
    return os.path.normpath(first[1]) if first else None


def _is_text(keys: KeyPath) -> bool:
    return bool(keys) and (keys[0] in _TEXT_KEYS or keys == ("checkpoints", "store") or recipe.is_text(keys))


def _check_one_program(job: Job, document: Document) -> None:
    given = [key for key in ("train", "script", "module") if getattr(job, key)]
    if not given:
        raise document.error((), "nothing to run. Add one of `train`, `script` or `module`.")
    if len(given) > 1:
        raise document.error((given[1],), f"cannot go with `{given[0]}`. Keep one of them.")
    if "model" in job.stage and not job.train:
        raise document.error(("stage",), "`model` goes with `train`. Give a script's model under `inputs`.")
    if job.train and job.args:
        raise document.error(("args",), "goes with `script` or `module`. Trainer settings go under train.args.")


def _check_placeholders(job: Job, document: Document) -> None:
    """Other text in braces passes unchanged, such as a prompt's template; a near miss is a slip."""
    known = {"output_dir", *job.inputs}
    for index, argument in enumerate(job.args):
        for name in set(PLACEHOLDER.findall(argument)) - known:
            if (offer := nearest(name, known, cutoff=0.8)).startswith("Did"):
                raise document.error(("args", index), f"{{{name}}} is not an input. {offer}")


def _place(location: str, keys: KeyPath, document: Document, on_disk: Callable[[str, KeyPath, Document], Path]) -> str:
    if not locations.is_url(location):
        return str(on_disk(location, keys, document))
    try:
        return locations.checked_url(location)
    except ValueError as error:
        raise document.error(keys, str(error)) from None


def _local(location: str, keys: KeyPath, document: Document) -> Path:
    if "://" in location:
        raise document.error(keys, "URLs are not supported here. Give a path on this machine.")
    return Path(os.path.abspath(document.path.parent.resolve() / os.path.expanduser(location)))


def _existing(location: str, keys: KeyPath, document: Document) -> Path:
    path = _local(location, keys, document)
    if not location or not path.exists():
        raise document.error(keys, text.missing_path(path) if location else "is empty. Give a path.")
    return path


def _locate_script(script: str, document: Document) -> str:
    path, folder = _existing(script, ("script",), document), document.path.parent.resolve()
    if not path.is_relative_to(folder):
        raise document.error(("script",), f"only {folder} is sent to the hosts. Move the job file above the script.")
    if path.is_dir():
        raise document.error(("script",), f"{path} is a folder. Name a file, or use `module`.")
    return path.relative_to(folder).as_posix()


def _locate_environment(name: str | None, document: Document) -> str | None:
    bundled = {*environment.bundled_environments(), *environment.FAMILIES} - {environment.AGENT}
    if name is None or name in bundled:
        return name
    keys = ("environment",)
    if "." not in name and "/" not in name and not _local(name, keys, document).exists():
        raise document.error(keys, f"'{name}' is not a bundled environment or a file. {nearest(name, bundled)}")
    path = _existing(name, keys, document)
    if path.is_dir():
        environment.read_wants(path)
    return str(path)
