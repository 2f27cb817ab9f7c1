"""Checks the config file of a job that runs Axolotl or LLaMA-Factory, for what would fail only on the hosts.

Only what depends on the hosts is checked. The trainers check their own settings, as in `launch rehearse`.
"""

import json
import os
import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from podlaunch.errors import InputError, nearest
from podlaunch.provision import stacks
from podlaunch.spec import environment
from podlaunch.spec.cluster import Cluster
from podlaunch.spec.job import Job
from podlaunch.spec.jobfile import PLACEHOLDER, JobFile
from podlaunch_payload import text
from podlaunch_payload.train.data.formats import files

Config = dict[str, Any]
# A file or folder that the trainer will open, and the key that names it.
Needed = tuple[str, str]
_HUB_NAME = re.compile(r"(\w[\w.-]*)/[\w.-]+")


@dataclass(frozen=True)
class Trainer:
    """How to read one trainer's config."""

    paths: Callable[[Config, Path], Iterator[Needed]]  # is also given the job's folder
    logins: Callable[[Config], Iterator[tuple[str, str]]]  # yields a key, and the variable that it needs
    places: tuple[str, ...]  # the keys, besides `output_dir` and `deepspeed`, whose value may be an absolute path
    override: str  # the argument that replaces a key's value, with {} for the key
    defaults: Config


def _axolotl_paths(config: Config, folder: Path) -> Iterator[Needed]:
    named = [(key, config.get(key)) for key in ("base_model", "lora_model_dir")]
    for key in ("datasets", "test_datasets"):
        sources = config.get(key)
        if isinstance(sources, list):
            named += [(key, source.get("path")) for source in sources if isinstance(source, dict)]
    return ((key, str(name)) for key, name in named if _is_local(name, folder))


def _axolotl_logins(config: Config) -> Iterator[tuple[str, str]]:
    if config.get("wandb_project") and config.get("wandb_mode", "online") in (None, "online"):
        yield "wandb_project", "WANDB_API_KEY"
    yield from ((key, "HF_TOKEN") for key in ("hub_model_id", "push_dataset_to_hub") if config.get(key))


def _llamafactory_paths(config: Config, folder: Path) -> Iterator[Needed]:
    if _is_local(model := config.get("model_name_or_path"), folder):
        yield "model_name_or_path", str(model)
    place = config.get("dataset_dir")
    if not _is_relative(place) or str(place).startswith(("ONLINE", "REMOTE:")) or config.get("tokenized_path"):
        return
    index = f"{place}/dataset_info.json"
    for key in ("dataset", "eval_dataset"):
        if not isinstance(names := config.get(key), str) or "${" in names:
            continue
        yield key, index
        described = _read(folder / index, json.loads)
        for name in map(str.strip, names.split(",")):
            if not isinstance(entry := described.get(name), dict):
                raise InputError(f"{folder / index} does not describe the {key} '{name}'. {nearest(name, described)}")
            if _is_relative(entry.get("file_name")) and not any(field.endswith("_url") for field in entry):
                yield key, f"{place}/{entry['file_name']}"


def _llamafactory_logins(config: Config) -> Iterator[tuple[str, str]]:
    trackers = config.get("report_to")
    if "wandb" in (trackers if isinstance(trackers, list) else [trackers]):
        yield "report_to", "WANDB_API_KEY"
    if config.get("push_to_hub") and not config.get("hub_token"):
        yield "push_to_hub", "HF_TOKEN"


# By the module that a job names.
TRAINERS = {
    "axolotl.cli.train": Trainer(
        _axolotl_paths, _axolotl_logins, ("base_model", "dataset_prepared_path"), "--{}=PATH", {}
    ),
    "llamafactory.launcher": Trainer(
        _llamafactory_paths,
        _llamafactory_logins,
        ("model_name_or_path", "dataset_dir"),
        "{}=PATH",
        {"dataset_dir": "data"},
    ),
}


def check(job_file: JobFile, sent: Collection[str], stack: Cluster, is_rehearsal: bool) -> None:
    """Raise InputError if the hosts would lack the config, a file that it names, or a login that it needs.

    `sent` lists the files of the job's folder that go to the hosts.
    """
    job, folder = job_file.job, job_file.folder
    trainer, (name, *overrides) = TRAINERS.get(job.module or ""), job.args or [""]
    if not trainer or not name.endswith((".yaml", ".yml")) or not _is_relative(name):
        return
    if job.setup and not (folder / name).exists():
        return  # `setup` may write it
    if problem := _why_missing(name, folder, sent):
        raise job_file.document.error(("args", 0), problem)
    # Both trainers take KEY=VALUE after the file. Such a value replaces the file's, and is not checked.
    replaced = {argument.lstrip("-").partition("=")[0].replace("-", "_") for argument in overrides}
    config = trainer.defaults | _read(folder / name, _parse_yaml) | dict.fromkeys(replaced, False)

    # A job with an environment of its own may also have hosts of its own making, with other folders and logins.
    is_bundled = environment.is_named(job.environment or "")
    if not job.setup:  # it may make any file or folder
        _check_paths(trainer, config, folder / name, folder, sent)
        if is_bundled and stacks.source_of(stack.kind).uses_pulumi:
            _refuse_absolute_paths(trainer, config, folder / name)
    if is_bundled and not is_rehearsal:  # a rehearsal publishes nothing
        _check_logins(trainer, config, folder / name, job)
    if len(stack.hosts) > 1 and not is_rehearsal and not any(key.startswith("fsdp_config") for key in replaced):
        _refuse_sharded_model(config.get("fsdp_config"), folder / name)


def _refuse_sharded_model(fsdp: Any, file: Path) -> None:
    if isinstance(fsdp, dict) and fsdp.get("final_state_dict_type") == "SHARDED_STATE_DICT":
        problem = "Axolotl merges a sharded model from one disk, and these hosts share none"
        raise InputError(f"{file}: fsdp_config.final_state_dict_type: {problem}. Remove the setting.")


def _refuse_absolute_paths(trainer: Trainer, config: Config, file: Path) -> None:
    """Refuse the folders of a container or a mounted bucket, which a new host lacks and its user may not make."""
    for key in ("output_dir", "deepspeed", *trainer.places):
        path = config.get(key)
        if isinstance(path, str) and path.startswith("/") and not path.startswith("/tmp/"):
            advice = (
                f"Give a path inside the job's folder: in this file, or as {trainer.override.format(key)} in `args`."
            )
            raise InputError(f"{file}: {key}: new cloud hosts have no {path}. {advice}")


def _check_logins(trainer: Trainer, config: Config, file: Path, job: Job) -> None:
    is_offline = job.env.get("WANDB_MODE", "online") != "online"
    given = {*job.secrets, *job.env, *(["WANDB_API_KEY"] if is_offline else [])}
    for key, variable in trainer.logins(config):
        if variable not in given:
            advice = f"Export {variable}, and list it under `secrets` in the job."
            raise InputError(f"{file}: {key}: needs a login, which the hosts lack. {advice}")


def _check_paths(trainer: Trainer, config: Config, file: Path, folder: Path, sent: Collection[str]) -> None:
    def require(key: str, path: str) -> None:
        if problem := _why_missing(path, folder, sent):
            raise InputError(f"{file}: {key}: {problem}")

    if _is_relative(config.get("deepspeed")):
        require("deepspeed", config["deepspeed"])
    for key, path in trainer.paths(config, folder):
        require(key, path)


def _why_missing(path: str, folder: Path, sent: Collection[str]) -> str | None:
    """Return why the hosts would lack a path that starts from the job's folder, or None if they get it."""
    relative = os.path.normpath(path)
    if relative == "." or any(file == relative or file.startswith(f"{relative}/") for file in sent):
        return None
    if relative.partition("/")[0] == "..":
        return (
            f"only {folder} is sent to the hosts, and {path} is outside it. Move it there, or name it under `inputs`."
        )
    if not (folder / relative).exists():
        return f"{text.missing_path(folder / relative)} The hosts get only the files in the job's folder."
    return f"{path} would not be sent, since it is ignored or an input. Add `!{relative}` to .launchignore."


def _is_relative(name: Any) -> bool:
    """Return whether a value is a path from the job's folder, as far as it can be known here."""
    if not isinstance(name, str) or not name or PLACEHOLDER.search(name):
        return False
    return not name.startswith(("/", "~")) and "://" not in name and "${" not in name


def _is_local(name: Any, folder: Path) -> bool:
    """Return whether a value that may also be a name on the Hub is a path from the job's folder."""
    if not _is_relative(name):
        return False
    if name.startswith(("./", "../")) or (folder / name).exists():
        return True
    hub_name = _HUB_NAME.fullmatch(name)
    return files.reader_of(name) is not None and (not hub_name or (folder / hub_name[1]).is_dir())


def _parse_yaml(source: str) -> Any:
    reader = YAML(typ="safe", pure=True)
    reader.allow_duplicate_keys = True  # as in Axolotl
    return reader.load(source)


def _read(path: Path, parse: Callable[[str], Any]) -> Config:
    try:
        content = parse(text.read_small(path))
    except MarkedYAMLError as error:
        line = f":{error.problem_mark.line + 1}" if error.problem_mark else ""
        advice = "Check that line and the one before it, for a space after each colon and for the indentation."
        raise InputError(f"{path}{line} cannot be read: {error.problem}. {advice}") from None
    except (YAMLError, json.JSONDecodeError) as error:
        raise InputError(f"{path} cannot be read: {' '.join(str(error).split())}") from None
    if not isinstance(content, dict):
        raise InputError(f"{path} does not hold a mapping of keys to values. Is it the file that you meant?")
    return content
