"""Tries a job's reward functions on this machine, on a few of its rows, so that a broken one never reaches a host."""

import contextlib
import importlib.metadata
import itertools
import json
import os
import pickle
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from packaging.utils import canonicalize_name

from podlaunch import paths
from podlaunch.deploy import bucket_cache, bundles
from podlaunch.deploy.environment_request import EnvironmentRequest
from podlaunch.errors import InputError
from podlaunch.progress import Event, Report, ignore
from podlaunch.runs import job_files, models
from podlaunch.runs.submit import data_checks
from podlaunch.spec import secret_names
from podlaunch.spec.job import Job
from podlaunch.spec.jobfile import JobFile
from podlaunch_payload.train.data import rows
from podlaunch_payload.train.data.columns import part_named
from podlaunch_payload.train.objectives.prompt_rows import Form, Prompt, is_in_prompt
from podlaunch_payload.train.recipe import Recipe
from podlaunch_payload.train.rewards import source, trial
from podlaunch_payload.train.rewards.naming import Reward

_ROWS_SEARCHED, _FIRST_ROWS, _MOST_ROWS = 10_000, 3, 12
# What the process gets beyond its rewards' time: to start, and to report that a reward has run out of time.
_SPARE_SECONDS = 10
# The modules of the bundled environments whose package has another name.
_PACKAGE_OF = {
    "yaml": "pyyaml",
    "dateutil": "python-dateutil",
    "markdown_it": "markdown-it-py",
    "cpuinfo": "py-cpuinfo",
    "functorch": "torch",
    "torchgen": "torch",
    "ruamel": "ruamel-yaml",
    "cuda": "cuda-bindings",
}


@dataclass
class Sample:
    """The rows that rewards are tried on, by their place, and the columns that are not part of any prompt."""

    rows: dict[str, Prompt] = field(default_factory=dict)
    other_columns: dict[str, None] = field(default_factory=dict)

    @property
    def form(self) -> Form:
        return Form.of((row.is_text for row in self.rows.values()), (row.columns for row in self.rows.values()))


def check(
    job_file: JobFile, environment: EnvironmentRequest | None, profile: str, report: Report = ignore
) -> list[str]:
    """Raise InputError if one of the job's rewards is broken, and return warnings.

    `environment` is the hosts'. Without it, no package is taken to be missing from them.
    """
    job, recipe = job_file.job, job_file.job.train
    if not recipe or not recipe.rewards:
        return []
    report(Event("phase", "Trying the rewards on a few rows"))
    pairs = [(reward, job_file.folder / reward.file if reward.file else None) for reward in recipe.rewards]
    for reward, file in pairs:
        if file:
            with _naming(reward):
                source.check(reward, file)
    try:
        sample = _sample(_with_local_data(recipe, profile), job)
    except bucket_cache.TooLargeError as error:
        return [f"the rewards were not tried, since {error} is too large to be read here. `launch data` tries them"]
    used = {name for reward, file in pairs for name in source.names_used(reward, file, job_file.folder)}
    warnings = _unused_column_warnings([name for name in sample.other_columns if name not in used])
    for reward, file in pairs:
        with _naming(reward):
            _check_columns(reward, file, sample)
    own = [reward for reward in recipe.rewards if reward.file]
    if not recipe.reward_trial_seconds:
        return [*warnings, "the rewards were not tried, since train.reward_trial_seconds is 0"]
    # Only a complete lock shows what the hosts lack. `setup`, or a dependency of a requirement, may add anything.
    packages = environment.package_names if environment and not environment.unlocked and not job.setup else None
    for reward, outcome in zip(own, _run_trial(job_file, own, sample, packages), strict=True):
        with _naming(reward):
            warnings += _judge(reward, outcome, job_file.folder, packages)
    return warnings


@contextlib.contextmanager
def _naming(reward: Reward) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"train.rewards: {reward}: {error}") from None


def _with_local_data(recipe: Recipe, profile: str) -> Recipe:
    pairs = zip(recipe.mixture, recipe.mixture_keys, strict=True)
    limit = bucket_cache.CHECKED_BYTES
    return recipe.with_mixture([bucket_cache.of_source(data, keys, profile, ignore, limit) for data, keys in pairs])


def _sample(recipe: Recipe, job: Job) -> Sample:
    """Return the first rows of each source, and each later row whose columns have other names or types."""
    sample, kinds = Sample(), set[object]()
    with data_checks.reaching_the_hub():
        for origin in recipe.sources():
            limit = _ROWS_SEARCHED if rows.is_local(origin.location) else rows.HUB_ROWS_CHECKED
            read = itertools.islice(rows.read(origin, models.token_of(job), may_stop_early=True), limit)
            for index, (place, prompt, layout) in enumerate(read):
                kind = (prompt.is_text, *((name, type(value)) for name, value in prompt.columns.items()))
                is_new = kind not in kinds and len(kinds) < _MOST_ROWS
                if is_new or (index < _FIRST_ROWS and len(sample.rows) < _MOST_ROWS):
                    kinds.add(kind)
                    sample.rows[place] = prompt
                sample.other_columns |= {name: None for name in prompt.columns if not is_in_prompt(name, layout)}
    return sample


def _unused_column_warnings(names: list[str]) -> list[str]:
    if not names:
        return []
    listing = ", ".join(f"'{name}'" for name in sorted(names))
    advice = "Use such a column in a reward, or list it under train.data.ignore"
    if parts := {part: name for name in names if (part := part_named(name)) in ("context", "system", "history")}:
        mapping = ", ".join(f"{part}: {name}" for part, name in parts.items())
        advice += f". To put it into the prompt, add {{{mapping}}} to train.data.columns"
    if any(part_named(name) == "completion" for name in names):
        advice += ". To train on given answers, use `objective: sft`"
    return [f"no reward names the column {listing:.300}, and the model does not see it. {advice}"]


def _check_columns(reward: Reward, file: Path | None, sample: Sample) -> None:
    """Refuse a reward that needs a column which the rows lack."""
    columns = list(sample.form.column_names)
    for name in source.required_parameters(reward, file):
        if name not in (*columns, *trial.PASSED, *reward.args):
            raise InputError(f"needs '{name}'. {trial.missing_column(name, columns)}")
    for name in reward.args.keys() & columns:
        raise InputError(f"its argument '{name}' would hide the column of that name. Rename one of the two.")


def _judge(reward: Reward, outcome: trial.Outcome, job_folder: Path, packages: set[str] | None) -> list[str]:
    """Raise InputError if a trial has shown that the reward would fail on the hosts. Otherwise return warnings."""
    if outcome.missing_module:
        module, beside = outcome.missing_module.partition(".")[0], (job_folder / str(reward.file)).parent
        if any(_has_module(folder, module) for folder in (beside, job_folder)):
            raise InputError(
                f"imports {outcome.missing_module}, which the hosts would not get. They get the job's folder, without "
                f"what .gitignore and .launchignore list. Move it there, or stop ignoring it.{outcome.problem}"
            )
        if packages is not None and not _is_provided(module, packages):
            raise InputError(
                f"imports {module}, which the hosts' environment lacks. Add its package to the job's `requirements`."
                f"{outcome.problem}"
            )
        return [
            f"{reward} was not tried, since it imports {outcome.missing_module}, which podlaunch's own Python lacks. "
            "`launch rehearse` runs it in the job's environment, at no cost"
        ]
    if outcome.problem:
        raise InputError(outcome.problem)
    if outcome.gave_only_none:
        return [f"{reward} returned None for every completion of its trial. A reward that always does teaches nothing"]
    return []


def _has_module(folder: Path, module: str) -> bool:
    return (folder / f"{module}.py").is_file() or any((folder / module).glob("*.py"))


def _is_provided(module: str, packages: set[str]) -> bool:
    own_packages = importlib.metadata.packages_distributions().get(module, [])
    return not packages.isdisjoint(map(canonicalize_name, [_PACKAGE_OF.get(module, module), *own_packages]))


def _absent_modules(packages: set[str] | None) -> list[str]:
    """Return the modules that this Python has only because podlaunch, or the user, has installed them here."""
    installed = importlib.metadata.packages_distributions().items() if packages is not None else ()
    return [
        module
        for module, providers in installed
        if module not in sys.stdlib_module_names and not (packages or set()) & set(map(canonicalize_name, providers))
    ]


def _run_trial(
    job_file: JobFile, rewards: list[Reward], sample: Sample, packages: set[str] | None
) -> Iterator[trial.Outcome]:
    """Yield each reward's outcome. The functions run in a copy of what the hosts get, and so find no other file."""
    job, recipe = job_file.job, job_file.job.train
    if not recipe or not rewards:
        return
    with tempfile.TemporaryDirectory(prefix="podlaunch-rewards-") as temporary:
        root = Path(temporary).resolve()
        code, originals = root / "code", {root / "code": job_file.folder}
        bundles.snapshot(job_file.folder, job_files.select_code(job_file), code)
        copied = []
        for reward in rewards:
            file = code / str(reward.file)
            if not file.is_relative_to(code):  # a file outside the job's folder is sent alone
                originals[alone := root / f"input-{len(originals)}"] = file.parent
                file = Path(bundles.snapshot(file.parent, [file.name], alone).root, file.name)
            copied.append(reward.model_copy(update={"file": str(file)}))
        generation = recipe.objective_entry.cost(recipe.trainer_args, recipe.is_adapter).generation
        request = trial.Request(
            rewards=copied,
            rows=[sample.form.row(prompt.turns, prompt.columns) for prompt in sample.rows.values()],
            places=list(sample.rows),
            group_size=generation.completions_per_prompt if generation else 1,
            seconds=recipe.reward_trial_seconds,
            folders=list(map(str, originals)),
            absent_modules=_absent_modules(packages),
        )
        outcomes = _outcomes(request, root, _variables(job))
    replacements = {str(copy): str(original) for copy, original in originals.items()}
    replacements |= {value: "***" for name in job.secrets if (value := os.environ.get(name))}
    for outcome in outcomes:
        problem = outcome.problem
        for old, new in replacements.items():
            problem = problem.replace(old, new)
        yield trial.Outcome(problem, outcome.missing_module, outcome.gave_only_none)


def _variables(job: Job) -> dict[str, str]:
    """Return the trial's environment variables. As on a host, a secret is there only if the job lists it."""
    own = {name: value for name, value in os.environ.items() if name in job.secrets or not secret_names.is_secret(name)}
    search_path = os.pathsep.join(filter(None, (str(paths.payload().parent), job.env.get("PYTHONPATH"))))
    return own | job.env | {"PYTHONPATH": search_path, "PYTHONUTF8": "1", "PYTHONUNBUFFERED": "1"}


def _outcomes(request: trial.Request, root: Path, variables: dict[str, str]) -> list[trial.Outcome]:
    """Run the trial's process in `root`. If it dies or hangs, the last outcome says so, and later rewards have none."""
    request_file, outcomes_file, output_file = root / "request", root / "outcomes", root / "output"
    request_file.write_bytes(pickle.dumps(request))
    outcomes_file.touch()
    command = [sys.executable, "-P", "-m", trial.__name__, str(request_file), str(outcomes_file)]
    with output_file.open("wb") as output:
        streams = {"stdin": subprocess.DEVNULL, "stdout": output.fileno(), "stderr": subprocess.STDOUT}
        process = subprocess.Popen(command, cwd=root / "code", env=variables, start_new_session=True, **streams)  # type: ignore[call-overload]
    try:
        ending = (
            f"ended its process with status {process.wait(request.seconds * len(request.rewards) + _SPARE_SECONDS)}."
        )
    except subprocess.TimeoutExpired:
        ending = trial.too_slow(request.seconds)
    finally:
        with contextlib.suppress(ProcessLookupError, PermissionError):  # macOS raises the second for a zombie
            os.killpg(process.pid, signal.SIGKILL)  # with whatever the functions have started
        process.wait()
    outcomes = [trial.Outcome(**json.loads(line)) for line in outcomes_file.read_text().splitlines()]
    if len(outcomes) < len(request.rewards):
        with output_file.open("rb") as printed:
            printed.seek(max(0, output_file.stat().st_size - 500))
            last_lines = printed.read().decode(errors="replace").splitlines()[-5:]
        outcomes.append(trial.Outcome("\n  ".join([ending, *last_lines])))
    return outcomes
