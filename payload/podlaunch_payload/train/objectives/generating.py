"""What GRPO and distillation share: their rows are prompts, and the model generates the answers that it learns from."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from podlaunch_payload.errors import InputError
from podlaunch_payload.train import fields
from podlaunch_payload.train.data import shapes
from podlaunch_payload.train.data.columns import Columns
from podlaunch_payload.train.data.turns import Row
from podlaunch_payload.train.objectives import prompt_rows
from podlaunch_payload.train.objectives.base import EncodedRow, Objective
from podlaunch_payload.train.objectives.prompt_rows import Prompt
from podlaunch_payload.yamlfile import Document

if TYPE_CHECKING:
    from podlaunch_payload.train.recipe import Recipe

# trl's defaults.
DEFAULTS: dict[str, Any] = {
    "per_device_train_batch_size": 8,
    "per_device_eval_batch_size": 8,
    "gradient_accumulation_steps": 1,
    "max_completion_length": 512,
    "ds3_gather_for_generation": True,
}
# trl reads text in these fields as JSON.
_MAPPINGS = (
    *("generation_kwargs", "chat_template_kwargs"),
    *("teacher_model_init_kwargs", "transformers_continuous_batching_config"),
)
WITHOUT_VLLM = fields.no_effect("the model generates with transformers, and not with vLLM")
RULES = (
    fields.except_keras(
        "max_prompt_length max_completion_length temperature top_p top_k min_p repetition_penalty generation_kwargs "
        "chat_template_kwargs cache_implementation disable_dropout beta log_completions num_completions_to_print "
        "log_unique_prompts shuffle_dataset pad_to_multiple_of",
        fields.USED,
    ),
    fields.Group(
        "ds3_gather_for_generation",
        fields.no_effect("only ZeRO-3 has weights to gather", True),
        fields.USED,
        fields.USED,
        fields.NOT_IN_KERAS,
    ),
    fields.except_keras(
        "use_vllm",
        fields.refused(
            "podlaunch does not size vLLM's memory, start its server or save its random state. Remove it to generate "
            "with transformers, or use a script of your own.",
            None,
            False,
        ),
    ),
    fields.except_keras(
        "vllm_mode vllm_model_impl vllm_enable_sleep_mode vllm_structured_outputs_regex vllm_server_base_url "
        "vllm_server_host vllm_server_port vllm_server_timeout vllm_group_port vllm_gpu_memory_utilization "
        "vllm_max_model_length vllm_tensor_parallel_size",
        WITHOUT_VLLM,
    ),
    fields.except_keras(
        "auto_find_batch_size",
        fields.refused("completions are generated for a batch of a fixed size. Remove it.", None, False),
    ),
    fields.except_keras("max_tool_calling_iterations", fields.no_effect("the model's tool calls are not run")),
    fields.except_keras("remove_unused_columns", fields.no_effect("train.data.ignore leaves columns out", False)),
    fields.except_keras("train_sampling_strategy", fields.no_effect("shuffle_dataset decides the order", "random")),
    fields.except_keras("data_seed", fields.no_effect("`seed` decides the order of the prompts")),
    fields.except_keras("label_names label_smoothing_factor", fields.no_effect("rows have no labels", 0)),
    fields.except_keras(
        "average_tokens_across_devices", fields.no_effect("the objective's loss has its own average", True)
    ),
)

# Says what a number has to be, and tests it.
Range = tuple[str, Callable[[Any], bool]]
ABOVE_ZERO: Range = ("above 0", lambda value: value > 0)
NOT_NEGATIVE: Range = ("0 or more", lambda value: value >= 0)
SHARE: Range = ("from 0 to 1", lambda value: 0 <= value <= 1)
_RANGES = {
    **dict.fromkeys(("max_completion_length", "temperature", "repetition_penalty"), ABOVE_ZERO),
    **dict.fromkeys(("top_p", "min_p"), SHARE),
    "top_k": NOT_NEGATIVE,
}


class Generating(Objective):
    """An objective whose rows are prompts."""

    parts = prompt_rows.PARTS
    engines = frozenset({"torchrun", "deepspeed", "plain"})
    engine_limit = "Generation changes its shapes at every token, which XLA and JAX would compile anew."
    token_arguments = ("chat_template_path", "chat_template_kwargs", "eos_token", "pad_token", "max_prompt_length")
    own_fields: Mapping[str, list[str]] = {
        **{name: ["null", "str"] for name in ("chat_template_path", "eos_token", "pad_token")},
        "max_prompt_length": ["int", "null"],
    }
    shape = shapes.PROMPT
    rows_have_answers = False

    def is_header(self, names: Sequence[str], columns: Columns) -> bool:
        return prompt_rows.has_prompt(names, columns)

    def sequences(self, row: Prompt) -> list[Row]:
        return [row.content]

    def encoder(
        self, tokenizer: Any, args: Mapping[str, Any], max_length: int | None
    ) -> Callable[[Prompt, Columns], EncodedRow]:
        return prompt_rows.encoder(tokenizer, args)

    def length_limit(self, args: Mapping[str, Any]) -> int | None:
        """Return the length of the longest prompt that is used. A longer one is left out, and never cut."""
        limit = args.get("max_prompt_length")
        if limit is not None and (not isinstance(limit, int) or limit < 1):
            raise InputError(f"train.args.max_prompt_length: {limit!r:.60} is not a number of tokens above 0.")
        return limit

    def validate(self, recipe: "Recipe", document: Document) -> "Recipe":
        if recipe.method == "scratch":
            problem = f"`objective: {self.name}` needs a model that can already write answers. Use full, lora or qlora."
            raise document.error(("train", "method"), problem)
        if recipe.lora:
            recipe.lora.refuse_adapter_on_head(document)
        args = recipe.args | {name: _mapping(name, recipe.args, document) for name in _MAPPINGS if name in recipe.args}
        recipe = recipe.model_copy(update={"args": args})
        for name, problem in self.conflicts(recipe):
            raise document.error(("train", "args", name), problem)
        return recipe

    def unused_arguments(self, args: Mapping[str, Any]) -> dict[str, str]:
        shown = ("num_completions_to_print", "log_unique_prompts")
        return {} if args.get("log_completions") else dict.fromkeys(shown, "it needs log_completions")

    def conflicts(self, recipe: "Recipe") -> Iterator[tuple[str, str]]:
        """Yield each of `train.args` that trl would fail on, or would not follow, with the reason and the fix."""
        args = recipe.args
        yield from out_of_range(args, _RANGES)
        if args.get("max_completion_length", 1) is None:
            yield "max_completion_length", "a completion needs a limit. Give a number of tokens."
        for name in ("max_new_tokens", "max_length", "num_return_sequences"):
            if name in (args.get("generation_kwargs") or {}):
                yield "generation_kwargs", f"trl and sizing would not know of {name} here. {_INSTEAD[name]}"
        for name in args.get("chat_template_kwargs") or ():
            if not str(name).isidentifier():
                yield "chat_template_kwargs", f"{name!r:.80} cannot be a variable of a template. Remove it."
        if args.get("chat_template_kwargs") and any("text" in data.columns for data in recipe.mixture):
            yield "chat_template_kwargs", "a prompt under columns.text gets no chat template. Remove one of the two."


_INSTEAD = {
    **dict.fromkeys(("max_new_tokens", "max_length"), "Set max_completion_length instead."),
    "num_return_sequences": "Remove it.",
}


def out_of_range(args: Mapping[str, Any], ranges: Mapping[str, Range]) -> Iterator[tuple[str, str]]:
    for name, (description, is_allowed) in ranges.items():
        if isinstance(args.get(name), int | float) and not is_allowed(args[name]):
            yield name, f"must be {description}."


def check_context(model: str, config: Mapping[str, Any], longest_prompt: int, args: Mapping[str, Any]) -> list[str]:
    """Return a warning if a prompt and its completion can be longer than the context in a model's config.

    Raise InputError instead if the model looks its positions up in a table, and so would fail.
    """
    positions = config.get("n_positions") or config.get("max_position_embeddings")
    completion = args.get("max_completion_length", DEFAULTS["max_completion_length"])
    if not isinstance(positions, int) or longest_prompt + completion <= positions:
        return []
    room = positions - completion
    leave_out = f", or set max_prompt_length to {room} to leave longer prompts out" if room > 0 else ""
    problem = (
        f"a prompt of {longest_prompt} tokens and a completion of {completion} exceed the {positions} positions of "
        f"{model}. Lower train.args.max_completion_length{leave_out}"
    )
    if config.get("n_positions"):
        raise InputError(f"{problem}.")
    return [problem]


def too_few_rows(rows: int | None, needed: int) -> str | None:
    """Return why the rows do not fill one batch of `needed` prompts, or None if they do or are not counted."""
    if rows is None or rows >= needed:
        return None
    return (
        f"completions are generated for {needed} prompts at once, and there are only {rows} rows to train on. "
        "Add rows, or lower per_device_train_batch_size or gradient_accumulation_steps in train.args."
    )


def _mapping(name: str, args: Mapping[str, Any], document: Document) -> Any:
    value = args[name]
    try:
        return dict(json.loads(value)) if isinstance(value, str) else value
    except (ValueError, TypeError):
        raise document.error(("train", "args", name), f"expected a mapping, found {value!r:.80}.") from None
