"""The job file's schema."""

from pathlib import Path
from typing import Annotated, Literal

from packaging.requirements import InvalidRequirement, Requirement
from pydantic import AfterValidator, Field, NonNegativeInt, PositiveInt

from podlaunch import paths
from podlaunch.errors import InputError
from podlaunch_payload.train.recipe import Recipe
from podlaunch_payload.yamlfile import Section, matching, setting

EngineName = Literal["deepspeed", "torchrun", "plain", "xla-spawn", "xla-spmd", "jax"]
Positive = Annotated[float, Field(gt=0)]


def _run_name(name: str) -> str:
    try:
        return paths.checked_name(name, "run")
    except InputError as error:
        raise ValueError(str(error)) from None


def _requirement(line: str) -> str:
    is_bare_url = line.startswith(("git+https://", "git+http://", "git+ssh://", "https://", "http://"))
    try:
        url = Requirement(f"unnamed @ {line}" if is_bare_url else line).url
    except InvalidRequirement:
        raise ValueError(
            "not a requirement. Write `name`, `name==1.2` or a URL. Paths and pip's options go in a requirements.txt, "
            "as the job's `environment`"
        ) from None
    if url and url.startswith("file:"):
        raise ValueError("hosts cannot read this machine's files. Put the wheel in pip's find-links folder")
    return line


def _inside_job_folder(pattern: str) -> str:
    path = Path(pattern.removeprefix("!"))
    if path.is_absolute() or ".." in path.parts or not path.parts:
        raise ValueError("name a file, folder or pattern below the job's folder")
    if any("**" in part and part != "**" for part in path.parts):
        raise ValueError("`**` stands alone between slashes, as in plots/**/*.png")
    return pattern


# A secret's value is never echoed, in case it was pasted here in place of its name.
VariableName = Annotated[
    str,
    matching(r"[A-Za-z_][A-Za-z0-9_]*", "not a variable's name. Use letters, digits and underscores"),
    matching(r"(?!LAUNCH_).*", "variables that start with LAUNCH_ are set by podlaunch. Choose another name"),
]
InputName = Annotated[
    str,
    matching(r"(?!output_dir$)[A-Za-z_]\w*", "name an input with letters, digits and underscores, not output_dir"),
]
RunName = Annotated[str, AfterValidator(_run_name)]
Package = Annotated[str, matching(r"[a-z0-9][a-z0-9+.:-]+", "not the name of a Debian package")]
Module = Annotated[str, matching(r"(?!.*\.py$)\w+(\.\w+)*", "not a module's name, such as pkg.train")]
Seconds = Annotated[float, Field(ge=0)]


class Checkpoints(Section):
    store: str | None = setting(
        "A folder or a bucket's URL; the run goes into `RUN/` below it. By default the stack's bucket, else "
        "`runs/RUN/store`.",
        None,
    )
    keep: PositiveInt = setting("Committed checkpoints to keep.", 3)


class Limits(Section):
    max_restarts: NonNegativeInt | None = setting(
        "Restart a failed job this many times. By default 3 on cloud stacks, else 0.", None
    )
    save_seconds: Seconds = setting("For the last save before a stop. 0 turns it off.", 300)
    stall_seconds: Seconds = setting(
        "Fail when no host shows output, a step or a checkpoint for this long. 0 turns it off.", 1800
    )
    max_hours: Positive | None = setting("Stop after this long, over all attempts, and end cloud hosts.", None)
    max_cost: Positive | None = setting(
        "Stop likewise at this many dollars, by the stack's hourly price. It never applies to a stack without one.",
        None,
    )


class Job(Section):
    name: RunName | None = setting("The run's name. By default the file's or the folder's.", None)
    engine: EngineName | None = setting("What starts the ranks. By default it follows from the environment.", None)
    environment: str | None = setting(
        "A bundled one, a folder, a `requirements.txt` or a `uv.lock`. By default what suits the stack and the engine.",
        None,
    )
    requirements: list[Annotated[str, AfterValidator(_requirement)]] = setting(
        "Packages on top of the environment.", []
    )
    apt: list[Package] = setting("Debian packages, installed once on each host.", [])
    setup: str | None = setting("A shell line, run once on each host.", None)
    ops: list[Literal["cpu_adam", "async_io", "fused_adam"]] = setting(
        "DeepSpeed's ops to build for a script before it starts.", []
    )
    env: dict[VariableName, str] = setting(
        "Variables. Values stay as typed: `007` is not 7. They are stored with the run.", {}
    )
    secrets: list[VariableName] = setting("Names of variables of yours that the job gets. They are never stored.", [])
    stage: list[Literal["model", "environment"]] = setting("What to bring to hosts without internet.", [])
    checkpoints: Checkpoints = setting("Where the run is stored.", Checkpoints())
    limits: Limits = setting("When the run is restarted or ended.", Limits())

    train: Recipe | None = setting("Supervised fine-tuning with the bundled payload.", None)
    script: str | None = setting("A Python file in the job's folder, or a `.sh` file for bash.", None)
    module: Module | None = setting("A module to run with `python -m`.", None)
    args: list[str] = setting(
        "The script's arguments, as typed. `{output_dir}` and the names of inputs are filled in; other braces are left "
        "alone.",
        [],
    )
    inputs: dict[InputName, str] = setting("Names for files, folders or bucket URLs to put on every host's disk.", {})
    outputs: list[Annotated[str, AfterValidator(_inside_job_folder)]] = setting(
        "Files, folders or patterns below the job's folder to collect whatever their size. One that starts with `!` is "
        "never collected.",
        [],
    )

    @property
    def is_shell(self) -> bool:
        return (self.script or "").endswith(".sh")
