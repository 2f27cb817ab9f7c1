"""GRPO: the model writes several completions for each prompt, and learns from those that the rewards score higher."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from podlaunch_payload.errors import InputError, nearest
from podlaunch_payload.train import fields
from podlaunch_payload.train.data.columns import Columns
from podlaunch_payload.train.data.formats.base import typed
from podlaunch_payload.train.objectives import generating, prompt_rows
from podlaunch_payload.train.objectives.base import Cost, Generation, ParseContext, describe_reference
from podlaunch_payload.train.objectives.generating import ABOVE_ZERO, NOT_NEGATIVE, SHARE
from podlaunch_payload.train.objectives.prompt_rows import Prompt
from podlaunch_payload.train.rewards import naming
from podlaunch_payload.yamlfile import Document

if TYPE_CHECKING:
    from podlaunch_payload.train.recipe import Recipe

_DEFAULTS: dict[str, Any] = generating.DEFAULTS | {"num_generations": 8, "num_iterations": 1, "loss_type": "dapo"}
# trl lists no choices for these fields, and finds a wrong one only in the first step.
_CHOICES = {
    "loss_type": ("dapo", "grpo", "dr_grpo", "bnpo", "cispo", "sapo", "luspo", "vespo"),
    "scale_rewards": ("group", "batch", "none"),
    "importance_sampling_level": ("token", "sequence"),
    "multi_objective_aggregation": ("sum_then_normalize", "normalize_then_sum"),
}
_RANGES = {
    **dict.fromkeys(("num_generations_eval", "num_iterations", "ref_model_sync_steps"), ABOVE_ZERO),
    **dict.fromkeys(("generation_batch_size", "steps_per_generation"), ABOVE_ZERO),
    **dict.fromkeys(("sapo_temperature_neg", "sapo_temperature_pos"), ABOVE_ZERO),
    **dict.fromkeys(("beta", "epsilon", "epsilon_high"), NOT_NEGATIVE),
    **dict.fromkeys(("top_entropy_quantile", "ref_model_mixup_alpha"), SHARE),
    "num_generations": ("at least 2, since completions are compared with each other", lambda count: count >= 2),
}
_CONTINUOUS_BATCHING = ("use_transformers_continuous_batching", "use_transformers_paged")
_CLIPPING_LOSSES = ("dapo", "grpo", "dr_grpo", "bnpo", "luspo")
# Each key holds fields, separated by spaces, which have no effect without one of these losses, or these other fields.
_READ_BY_LOSSES = {
    "epsilon delta": _CLIPPING_LOSSES,
    "epsilon_high": (*_CLIPPING_LOSSES, "cispo"),
    "sapo_temperature_neg sapo_temperature_pos": ("sapo",),
    "vespo_k_pos vespo_lambda_pos vespo_k_neg vespo_lambda_neg": ("vespo",),
}
_NEEDS = {
    "entropy_coef_min entropy_coef_max entropy_coef_delta entropy_target": ("use_adaptive_entropy",),
    "use_bias_correction_kl": ("beta",),
    "transformers_continuous_batching_config": _CONTINUOUS_BATCHING,
}
# trl keeps a column of one of these names from the reward functions, or takes it for images.
_TRL_COLUMNS = ("prompt", "completion", "image", "images")


class GroupRelativePolicyOptimization(generating.Generating):
    name = "grpo"
    config_class = "GRPOConfig"
    trainer = "podlaunch_payload.train.objectives.grpo_trainer:build"
    own_keys = ("rewards", "reward_trial_seconds")
    field_rules = fields.Rules(
        *generating.RULES,
        fields.except_keras(
            "num_generations num_generations_eval generation_batch_size steps_per_generation num_iterations "
            "reward_weights multi_objective_aggregation scale_rewards loss_type epsilon epsilon_high delta "
            "sapo_temperature_neg sapo_temperature_pos vespo_k_pos vespo_lambda_pos vespo_k_neg vespo_lambda_neg "
            "importance_sampling_level mask_truncated_completions off_policy_mask_threshold top_entropy_quantile "
            "entropy_coef use_adaptive_entropy entropy_coef_min entropy_coef_max entropy_coef_delta entropy_target "
            "use_bias_correction_kl sync_ref_model ref_model_mixup_alpha ref_model_sync_steps cast_lm_head_to_fp32 "
            "router_aux_loss_coef log_completions_hub_repo use_transformers_continuous_batching "
            "use_transformers_paged transformers_continuous_batching_config",
            fields.USED,
        ),
        fields.except_keras(
            "vllm_importance_sampling_correction vllm_importance_sampling_mode vllm_importance_sampling_clip_max "
            "vllm_importance_sampling_clip_min vllm_importance_sampling_cap",
            generating.WITHOUT_VLLM,
        ),
        fields.except_keras("log_multimodal", fields.no_effect("prompts hold only text")),
    )

    def parse_row(self, place: str, fields: dict[str, Any], context: ParseContext) -> tuple[Prompt, Columns]:
        prompt, layout = prompt_rows.parse(fields, context, keeps_columns=True)
        whole_prompt = layout.get("messages") or ("prompt" if "prompt" in layout.values() else None)
        columns = {name: typed(value, name) for name, value in fields.items() if name != whole_prompt}
        for name in (*naming.KEYWORDS, *_TRL_COLUMNS):
            if columns.pop(name, None) is not None and name not in layout.values():
                raise InputError(_collision_message(name))
        return Prompt(prompt.content, prompt.is_text, columns), layout

    def cost(self, args: Mapping[str, Any], is_adapter: bool) -> Cost:
        args = _DEFAULTS | dict(args)
        has_reference = bool(args.get("beta"))
        generation = Generation(
            args["max_completion_length"],
            args["num_generations"],
            args.get("steps_per_generation"),
            args.get("generation_batch_size"),
            args["num_iterations"],
            args["ds3_gather_for_generation"],
        )
        moves = bool(args.get("sync_ref_model"))
        summary = describe_reference(is_adapter, moves) if has_reference else "at beta 0 there is no reference model"
        if any(map(args.get, _CONTINUOUS_BATCHING)):
            summary += "; continuous batching sizes its cache by the free memory, so the peak can be higher"
        # These average over, or rank, the tokens of one batch.
        has_batch_loss = args["loss_type"] == "bnpo" or args.get("top_entropy_quantile", 1) < 1
        return Cost(
            model_copies=2 if has_reference and not is_adapter else 1,
            single_forward_passes=int(has_reference),
            pass_name="reference pass" if has_reference else "scoring pass",
            has_dropout=not args.get("disable_dropout"),
            has_tiled_loss=True,
            generation=generation,
            has_moving_reference=moves,
            depends_on_batch=has_batch_loss,
            summary=summary,
        )

    def default_args(self, args: Mapping[str, Any], method: str) -> dict[str, Any]:
        # An evaluation's batch must hold whole groups, and with this size it does on any number of ranks.
        group = _evaluation_group(args)
        is_whole = not isinstance(group, int) or group < 1 or _DEFAULTS["per_device_eval_batch_size"] % group == 0
        return {} if is_whole else {"per_device_eval_batch_size": group}

    def validate(self, recipe: "Recipe", document: Document) -> "Recipe":
        if not recipe.rewards:
            problem = "`objective: grpo` needs a reward function. Add one, as in `rewards: [rewards.py:exact]`."
            raise document.error(("train", "rewards"), problem)
        rewards: list[naming.Reward] = []
        for index, given in enumerate(recipe.rewards):
            reward = naming.validate(given, ("train", "rewards", index), document)
            if reward in rewards:
                problem = f"{reward} is listed twice. To give it more weight, set train.args.reward_weights."
                raise document.error(("train", "rewards", index), problem)
            rewards.append(reward)
        return super().validate(recipe.model_copy(update={"rewards": rewards}), document)

    def warnings(self, recipe: "Recipe") -> list[str]:
        return [
            f"train.args.{name} has no effect on CPUs. On GPUs, trl casts the trained weights to 16 bits for it, and a "
            "resume is not known to be exact. `launch rehearse --on-hosts` tests that"
            for name in _CONTINUOUS_BATCHING
            if recipe.args.get(name)
        ]

    def unused_arguments(self, args: Mapping[str, Any]) -> dict[str, str]:
        loss_type = args.get("loss_type", _DEFAULTS["loss_type"])
        unused = super().unused_arguments(args)
        for names, loss_types in _READ_BY_LOSSES.items():
            if loss_type not in loss_types:
                unused |= dict.fromkeys(names.split(), f"only the loss_type {' or '.join(loss_types)} reads it")
        for names, needed in _NEEDS.items():
            if not any(map(args.get, needed)):
                unused |= dict.fromkeys(names.split(), f"it needs {needed[0]}")
        return unused

    def conflicts(self, recipe: "Recipe") -> Iterator[tuple[str, str]]:
        args = recipe.args
        yield from super().conflicts(recipe)
        yield from generating.out_of_range(args, _RANGES)
        if args.get("num_generations", 2) is None:
            yield "num_generations", "give the number of completions for each prompt, 2 or more."
        for name, choices in _CHOICES.items():
            if isinstance(args.get(name), str) and args[name] not in choices:
                yield name, f"{args[name]!r:.80} is not a choice. {nearest(args[name], choices)}"
        if args.get("generation_batch_size") and args.get("steps_per_generation"):
            yield "steps_per_generation", "says the same as generation_batch_size. Keep one of the two."
        if problem := _weights_problem(args.get("reward_weights"), len(recipe.rewards)):
            yield "reward_weights", problem
        if args.get("sync_ref_model") and not args.get("beta"):
            yield "sync_ref_model", "with beta at 0 there is no reference model. Set beta, or remove this."
        if args.get("sync_ref_model") and recipe.is_adapter:
            yield "sync_ref_model", "an adapter's reference is its base model, which cannot move. Use `method: full`."
        if args.get("log_completions_hub_repo") and not args.get("log_completions"):
            yield "log_completions_hub_repo", "needs `log_completions: true`. Set that, or remove this."
        sampling = args.get("generation_kwargs") or {}
        if sampling.get("do_sample") is False or sampling.get("top_k", args.get("top_k")) == 1:
            name = "top_k" if args.get("top_k") == 1 else "generation_kwargs"
            yield name, "a prompt's completions would all be the same, which teaches nothing. Let the model sample."

    def batch_problem(
        self, args: Mapping[str, Any], ranks: int, rows: int | None = None, evaluates: bool = False
    ) -> str | None:
        args = _DEFAULTS | dict(args)
        batch, group = args["per_device_train_batch_size"], args["num_generations"]
        on_ranks = f"{ranks} rank{'s' if ranks > 1 else ''}"
        if completions := args.get("generation_batch_size"):
            if completions % (batch * ranks):
                return (
                    f"train.args.generation_batch_size is {completions}, which {on_ranks} cannot share in batches of "
                    f"{batch}. Make it a multiple of {batch * ranks}."
                )
            origin = "generation_batch_size"
        else:
            name = "steps_per_generation" if args.get("steps_per_generation") else "gradient_accumulation_steps"
            completions = batch * ranks * args[name]
            origin = f"per_device_train_batch_size {batch} x {on_ranks} x {name} {args[name]}"
        if completions % group:
            divisor = next((size for size in range(min(group, completions), 1, -1) if completions % size == 0), None)
            other_group = f", or set num_generations to {divisor}" if divisor else ""
            return (
                f"the {completions} completions that are generated at once ({origin}) do not make whole groups of "
                f"{group} (num_generations). In train.args, make them a multiple of {group}{other_group}."
            )
        evaluated, evaluation_group = args["per_device_eval_batch_size"] * ranks, _evaluation_group(args)
        if evaluates and evaluated % evaluation_group:
            return (
                f"an evaluation's batch of {evaluated} completions on {on_ranks} does not make whole groups of "
                f"{evaluation_group}. Set train.args.per_device_eval_batch_size to {evaluation_group}, or "
                "num_generations_eval to 1."
            )
        return generating.too_few_rows(rows, completions // group)


def _weights_problem(weights: Any, rewards: int) -> str | None:
    if weights is None:
        return None
    if not isinstance(weights, list) or not all(type(weight) in (int, float) for weight in weights):
        return f"expected a list of numbers, found {weights!r:.80}."
    if len(weights) != rewards:
        return f"give one weight for each reward: it has {len(weights)}, and train.rewards has {rewards}."
    return None if any(weights) else "with every weight 0 there is nothing to learn. Give one another weight."


def _evaluation_group(args: Mapping[str, Any]) -> Any:
    return args.get("num_generations_eval") or args.get("num_generations", _DEFAULTS["num_generations"])


def _collision_message(name: str) -> str:
    if name in ("image", "images"):
        return f"{name}: only text is trained on. Remove the field, or list it under train.data.ignore."
    return (
        f"{name}: trl uses this name itself, so the column could not reach the reward functions. "
        "Rename the column, or list it under train.data.ignore."
    )
