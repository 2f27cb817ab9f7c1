"""Chooses a few of GRPO's latest completions for the metrics file, from which the report shows them."""

import math
from typing import Any

# These limits keep the samples of a whole run to about a megabyte.
_RECORDS_PER_RUN, _GROUPS = 100, 2
_PROMPT_CHARACTERS, _COMPLETION_CHARACTERS = 1000, 2000
_GAP = " [...] "


def for_record(trainer: Any) -> list[dict[str, Any]]:
    """Return the samples for the training step that is being logged. Most Trainers, and most steps, have none.

    They are the best and the worst completion of two prompts. They depend only on the step and on what trl has kept
    for its own `log_completions`, so a resumed run has the same ones.
    """
    kept, size = getattr(trainer, "_logs", None), getattr(trainer, "num_generations", None)
    if not isinstance(kept, dict) or not kept.get("advantages") or not size or not _is_due(trainer.state):
        return []
    prompts, completions, advantages = (list(kept[name]) for name in ("prompt", "completion", "advantages"))
    rewards = {name: list(values) for name, values in kept["rewards"].items()}
    weights = dict(zip(trainer.reward_func_names, trainer.reward_weights.tolist(), strict=False))

    def sample(index: int) -> dict[str, Any]:
        given = {name: values[index] for name, values in rewards.items()}
        weighted = [weights[name] * value for name, value in given.items() if not math.isnan(value)]
        return {
            "prompt": _shortened(_text(prompts[index], with_roles=True), _PROMPT_CHARACTERS),
            "completion": _shortened(_text(completions[index], with_roles=False), _COMPLETION_CHARACTERS),
            "rewards": {name: _finite(value) for name, value in given.items()},
            "reward": _finite(sum(weighted)) if weighted else None,
            "advantage": _finite(advantages[index]),
        }

    chosen: list[int] = []
    for start in range(0, min(len(advantages) - size + 1, _GROUPS * size), size):
        ranked = sorted(range(start, start + size), key=lambda index: -advantages[index])
        chosen += (ranked[0], ranked[-1])
    return list(map(sample, chosen))


def _is_due(state: Any) -> bool:
    """Return whether this is the first logged step, the last, or one of an even series between them."""
    every = max(1, int(state.logging_steps))
    interval = every * math.ceil(state.max_steps / every / _RECORDS_PER_RUN)
    step: int = state.global_step
    return step <= every or step + every > state.max_steps or step % interval == 0


def _text(content: Any, with_roles: bool) -> str:
    """Return a string, or a list of turns, as one text."""
    if not isinstance(content, list):
        return str(content)
    shows_roles = len(content) > 1 or (with_roles and content[0].get("role") != "user") if content else False
    return "\n".join(f"{turn.get('role')}: {_said(turn)}" if shows_roles else _said(turn) for turn in content)


def _said(turn: dict[str, Any]) -> str:
    """Return a turn's reasoning, text and tool calls. trl may have parsed a completion into these."""
    content = turn.get("content") or ""
    if isinstance(content, list):
        content = "".join(part.get("text") or f"[{part.get('type')}]" for part in content)
    reasoning = turn.get("reasoning_content") or turn.get("reasoning") or turn.get("thinking")
    calls = [f"[tool call] {call.get('function', call)}" for call in turn.get("tool_calls") or ()]
    return "\n".join(filter(None, (f"[reasoning] {reasoning}" if reasoning else "", str(content), *calls)))


def _shortened(text: str, limit: int) -> str:
    """Cut the middle out of a long text. A prompt's question and a completion's result are usually at the end."""
    half = (limit - len(_GAP)) // 2
    return text if len(text) <= limit else text[:half] + _GAP + text[-half:]


def _finite(value: float) -> float | None:
    return round(value, 6) if math.isfinite(value) else None
