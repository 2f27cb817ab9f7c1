"""Calls a job's reward functions on a few rows, as trl will. The launcher runs this module in a process of its own.

`python -m podlaunch_payload.train.rewards.trial REQUEST OUTCOMES` reads a pickled `Request`, and appends a line of JSON
to OUTCOMES for each reward. So the functions may print what they like, and one that ends the process is known.
"""

import asyncio
import copy
import dataclasses
import inspect
import itertools
import json
import math
import os
import pickle
import signal
import sys
import traceback
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from podlaunch_payload.errors import InputError, nearest
from podlaunch_payload.train.rewards import loading
from podlaunch_payload.train.rewards.naming import KEYWORDS, Reward

# No model runs in the trial. A model writes anything, including nothing, and a reward has to score it.
COMPLETIONS = ("Let me think. The answer is 42.", "42", "")
# trl passes `environments` only to a script that has some.
PASSED = tuple(name for name in KEYWORDS if name != "environments")


@dataclass(frozen=True)
class Request:
    """`rows` are as trl gets them, and `places` say where the user finds each."""

    rewards: list[Reward]
    rows: list[dict[str, Any]]
    places: list[str]
    group_size: int
    seconds: float  # for each reward
    folders: list[str]  # those that hold the user's code
    absent_modules: list[str]  # those that this Python has, and the hosts will not


@dataclass(frozen=True)
class Outcome:
    """How one reward's trial ended. `problem` is empty if it passed."""

    problem: str = ""
    missing_module: str = ""  # set if the problem is that this module cannot be imported
    gave_only_none: bool = False


class _TimeLimit(BaseException):
    """Raised inside the user's code, whose `except Exception` must not catch it."""


def try_reward(reward: Reward, request: Request) -> Outcome:
    """Import a reward function and call it. Whatever goes wrong is returned, with the user's own line."""
    function = None
    try:
        function = loading.load(reward)
        return _judge(_call(function, request.rows, request.group_size), request)
    except InputError as error:
        return Outcome(str(error))
    except _TimeLimit as error:
        return Outcome(f"{too_slow(request.seconds)}{_user_line(error, request.folders)}")
    except ModuleNotFoundError as error:
        return Outcome(_user_line(error, request.folders), missing_module=error.name or str(error))
    except BaseException as error:  # the user's code can raise anything, SystemExit included
        message = error.msg if isinstance(error, SyntaxError) else str(error)
        raised = f"{type(error).__name__}: {message:.500}".rstrip(":. ")
        if function is None:
            return Outcome(f"cannot be imported: {raised}.{_user_line(error, request.folders)}")
        advice = _advice(error, reward, request.rows[0]) or _failing_case(function, request)
        return Outcome(f"raised {raised}. {advice}{_user_line(error, request.folders)}")


def too_slow(seconds: float) -> str:
    return f"did not finish within {seconds:g} seconds. If it needs longer, raise train.reward_trial_seconds."


def _call(function: loading.Function, rows: list[dict[str, Any]], size: int, texts: Iterable[str] = COMPLETIONS) -> Any:
    """Call a reward function on `size` completions for each row."""
    batch = copy.deepcopy([row for row in rows for _ in range(size)])
    contents = list(itertools.islice(itertools.cycle(texts), len(batch)))
    is_text = isinstance(batch[0]["prompt"], str)
    result = function(
        prompts=[row["prompt"] for row in batch],
        completions=contents if is_text else [[{"role": "assistant", "content": content}] for content in contents],
        completion_ids=[list(range(len(content.split()) + 1)) for content in contents],
        trainer_state=_first_state(),
        log_extra=lambda column, values: None,
        log_metric=lambda name, value: None,
        **{name: [row[name] for row in batch] for name in batch[0] if name != "prompt"},
    )
    if inspect.iscoroutinefunction(function):
        result = asyncio.run(result)
    return list(result) if inspect.isgenerator(result) or isinstance(result, map) else result


def _first_state() -> SimpleNamespace:
    """Return the usual fields of transformers' TrainerState, as they are at a run's first step."""
    counts = dict.fromkeys(("global_step", "epoch", "num_input_tokens_seen", "total_flos"), 0)
    lengths = dict.fromkeys(("max_steps", "num_train_epochs", "logging_steps", "eval_steps", "save_steps"), 1)
    ranks = dict.fromkeys(("is_world_process_zero", "is_local_process_zero"), True)
    return SimpleNamespace(**counts, **lengths, **ranks, log_history=[], best_metric=None)


def _judge(result: Any, request: Request) -> Outcome:
    """Check that a function has returned a number, or None, for each completion."""
    expected = len(request.rows) * request.group_size
    values = result.tolist() if hasattr(result, "tolist") else result
    if not isinstance(values, list | tuple):
        return Outcome(f"returned {result!r:.80}, which is not a list. Return one number for each completion.")
    if len(values) != expected:
        return Outcome(f"returned {len(values)} values for {expected} completions. Return one for each.")
    for index, value in enumerate(values):
        case = _case(request.places[index // request.group_size], COMPLETIONS[index % len(COMPLETIONS)])
        if value is not None and not _is_finite_number(value):
            return Outcome(
                f"returned {value!r:.80} for {case}. Return a finite number, or None if the reward does not apply."
            )
    return Outcome(gave_only_none=all(value is None for value in values))


def _is_finite_number(value: Any) -> bool:
    try:
        return math.isfinite(value)
    except (TypeError, ValueError, OverflowError):
        return False


def _case(place: str, completion: str) -> str:
    return f"{place} and the made-up completion {completion!r}"


def _failing_case(function: loading.Function, request: Request) -> str:
    """Return a sentence that names the first row and completion on which the function fails."""
    for (place, row), text in itertools.product(zip(request.places, request.rows, strict=True), COMPLETIONS):
        try:
            _call(function, [row], request.group_size, [text])
        except (Exception, SystemExit):
            return f"That was for {_case(place, text)}. A reward has to score any text that a model may write."
        except _TimeLimit:
            break
    return "Fix the function."


def _advice(error: BaseException, reward: Reward, row: Mapping[str, Any]) -> str | None:
    """Return the next step for an error that comes from the function's signature, or from the form of its inputs."""
    columns = [name for name in row if name != "prompt"]
    parameters = inspect.signature(loading.own_function(reward)).parameters.values()
    named = [parameter for parameter in parameters if parameter.kind is not parameter.VAR_POSITIONAL]
    given = {*columns, *PASSED, *reward.args}
    for parameter in named:
        if parameter.kind is parameter.POSITIONAL_ONLY:
            return "trl passes every argument by its name, so remove the `/` from the function's parameters."
        is_required = parameter.default is parameter.empty and parameter.kind is not parameter.VAR_KEYWORD
        if is_required and parameter.name not in given:
            return missing_column(parameter.name, columns)
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in named):
        return "trl passes every column and more, so end the function's parameters with **kwargs."
    if isinstance(error, KeyError) and _reads_keyword(error, named):
        return missing_column(str(error.args[0]), columns)
    is_text = isinstance(row["prompt"], str)
    if is_text and "string indices" in str(error):
        return (
            "These rows' prompts are strings, so each prompt and completion is a string too, and not a list of turns."
        )
    if not is_text and isinstance(error, TypeError | AttributeError) and "'list'" in str(error):
        return 'These rows\' prompts are turns, so each completion is a list too. Its text is completion[0]["content"].'
    return None


def _reads_keyword(error: KeyError, parameters: list[inspect.Parameter]) -> bool:
    """Return whether the line that failed takes an item of the function's **kwargs."""
    line = traceback.extract_tb(error.__traceback__)[-1].line or ""
    return any(f"{each.name}[" in line for each in parameters if each.kind is each.VAR_KEYWORD) and bool(error.args)


def missing_column(name: str, columns: list[str]) -> str:
    if name in ("prompt", "completion"):
        return f"trl passes a list, called `{name}s`. Give the parameter that name."
    choices = nearest(name, columns) if columns else "They have only a prompt."
    return f"The rows have no column '{name}'. {choices}"


def _user_line(error: BaseException, folders: list[str]) -> str:
    """Return the innermost line of the user's own code that an error came through, on a line of its own."""
    lines = [(frame.filename, frame.lineno, frame.line) for frame in traceback.extract_tb(error.__traceback__)]
    if isinstance(error, SyntaxError):
        lines.append((error.filename or "", error.lineno, error.text))
    for file, number, source in reversed(lines):
        if any(map(Path(file).is_relative_to, folders)):
            return f"\n  {file}:{number}: {(source or '').strip():.200}"
    return ""


def _raise_time_limit(*_: object) -> None:
    raise _TimeLimit


def main(request_file: str, outcomes_file: str) -> None:
    request: Request = pickle.loads(Path(request_file).read_bytes())
    for name in request.absent_modules:
        sys.modules.setdefault(name, None)  # type: ignore[arg-type]  # this makes Python refuse to import it
    signal.signal(signal.SIGALRM, _raise_time_limit)
    for reward in request.rewards:
        signal.setitimer(signal.ITIMER_REAL, request.seconds)
        outcome = try_reward(reward, request)
        signal.setitimer(signal.ITIMER_REAL, 0)
        with open(outcomes_file, "a") as outcomes:
            print(json.dumps(dataclasses.asdict(outcome)), file=outcomes)
    os._exit(0)  # without waiting for threads that the functions have started


if __name__ == "__main__":
    main(*sys.argv[1:])
