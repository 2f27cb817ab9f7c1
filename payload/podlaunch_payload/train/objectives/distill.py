"""Distillation: the model writes a completion for each prompt, and learns a teacher's probabilities for its tokens."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from podlaunch_payload.train import fields
from podlaunch_payload.train.data.columns import Columns
from podlaunch_payload.train.objectives import generating, prompt_rows
from podlaunch_payload.train.objectives.base import Cost, Generation, ParseContext
from podlaunch_payload.train.objectives.prompt_rows import Prompt
from podlaunch_payload.yamlfile import Document

if TYPE_CHECKING:
    from podlaunch_payload.train.recipe import Recipe

# The bytes of a weight in each `dtype` that a teacher may have. Stored weights are taken to have 16 bits.
_WIDTHS = {"auto": 2, "float32": 4, "bfloat16": 2, "float16": 2}


class Distillation(generating.Generating):
    name = "distill"
    config_class = "DistillationConfig"
    needs = ("trl>1.9.0",)  # until then the trainer was experimental
    trainer = "podlaunch_payload.train.objectives.distill_trainer:build"
    own_keys = ("teacher",)
    field_rules = fields.Rules(
        *generating.RULES,
        fields.except_keras("teacher_model_revision teacher_model_init_kwargs", fields.USED),
        fields.except_keras("teacher_model_name_or_path", fields.refused("set train.teacher instead.", None)),
    )

    def parse_row(self, place: str, fields: dict[str, Any], context: ParseContext) -> tuple[Prompt, Columns]:
        return prompt_rows.parse(fields, context, keeps_columns=False)

    def cost(self, args: Mapping[str, Any], is_adapter: bool) -> Cost:
        args = generating.DEFAULTS | dict(args)
        generation = Generation(args["max_completion_length"], gathers_weights=args["ds3_gather_for_generation"])
        return Cost(
            has_tiled_loss=True,
            has_dropout=not args.get("disable_dropout"),
            generation=generation,
            teacher_width=_WIDTHS.get((args.get("teacher_model_init_kwargs") or {}).get("dtype", "")),
            summary="the teacher scores every completion",
        )

    def validate(self, recipe: "Recipe", document: Document) -> "Recipe":
        if not recipe.teacher:
            problem = "`objective: distill` needs a teacher: a Hub id, a folder or a bucket URL. Add one."
            raise document.error(("train", "teacher"), problem)
        if recipe.special_tokens:
            problem = "the teacher has no probabilities for new tokens. Remove it, or use another objective."
            raise document.error(("train", "special_tokens"), problem)
        return super().validate(recipe, document)

    def conflicts(self, recipe: "Recipe") -> Iterator[tuple[str, str]]:
        yield from super().conflicts(recipe)
        yield from generating.out_of_range(recipe.args, {"beta": generating.SHARE})
        loading = recipe.args.get("teacher_model_init_kwargs") or {}
        if "revision" in loading:
            yield "teacher_model_init_kwargs", "the teacher is fetched before it is loaded. Use teacher_model_revision."
        if loading.get("dtype", "auto") not in _WIDTHS:
            yield "teacher_model_init_kwargs", f"its dtype must be one of {', '.join(_WIDTHS)}."

    def batch_problem(
        self, args: Mapping[str, Any], ranks: int, rows: int | None = None, evaluates: bool = False
    ) -> str | None:
        args = generating.DEFAULTS | dict(args)
        prompts = args["per_device_train_batch_size"] * args["gradient_accumulation_steps"] * ranks
        return generating.too_few_rows(rows, prompts)
