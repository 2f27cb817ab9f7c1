"""Builds a trl Trainer that generates from the prompts that podlaunch has tokenized. Only hosts import this module."""

import json
from typing import Any

import pyarrow.compute

from podlaunch_payload.errors import InputError
from podlaunch_payload.train import trl_training
from podlaunch_payload.train.data import templates, tokens
from podlaunch_payload.train.objectives import generating
from podlaunch_payload.train.objectives.prompt_rows import Form


class TokenizedPrompts:
    """Goes before GRPOTrainer or DistillationTrainer among a class's bases.

    trl would tokenize each prompt again, with today's date in the template, no template for a string, and none of the
    row's own tools. The model has to see what `launch data` shows, and what it will see at inference.
    """

    form: Form

    def _generate_and_score_completions(self, inputs: list[dict[str, Any]]) -> Any:
        self._prompt_ids = [row["prompt_ids"] for row in inputs]
        rows = [self.form.stored_row(row) for row in inputs]
        return super()._generate_and_score_completions(rows)  # type: ignore[misc]

    def _tokenize_prompts(self, prompts: list[Any]) -> tuple[list[list[int]], None, dict[str, Any]]:
        return self._prompt_ids, None, {}  # there are no images, and so no inputs for them


def build(trl_class: Any, inputs: trl_training.TrainerInputs, **options: Any) -> Any:
    """Build one of trl's generating trainers. `options` are passed on to it."""
    recipe, config = inputs.recipe, inputs.config
    if not hasattr(trl_class, "_tokenize_prompts"):
        raise InputError(f"`objective: {recipe.objective}` needs a newer trl. Use a bundled environment's version.")
    # The config has the sizes that count: a rehearsal, or a resume on other hosts, has changed the job's.
    sizes, evaluates = vars(config), inputs.evaluation is not None
    if problem := recipe.objective_entry.batch_problem(sizes, config.world_size, len(inputs.training), evaluates):
        raise InputError(problem)
    trainer_class = type(trl_class.__name__, (TokenizedPrompts, trl_class), {})
    trainer = trl_training.build_trl_trainer(trainer_class, inputs, **options)
    _check_context(trainer.model.config, inputs)
    trainer.form = _form_of(inputs)
    _stop_at_end_of_answer(trainer, inputs.tokenizer)
    if config.chat_template_kwargs:
        templates.set_defaults(inputs.tokenizer, config.chat_template_kwargs)
    return trainer


def _tables(inputs: trl_training.TrainerInputs) -> list[Any]:
    return [rows.data for rows in (inputs.training, inputs.evaluation) if rows is not None]


def _check_context(model_config: Any, inputs: trl_training.TrainerInputs) -> None:
    """Refuse a prompt that would end the run at some later step. The launcher may have seen only some of the rows."""
    lengths = (pyarrow.compute.list_value_length(table.column("prompt_ids")) for table in _tables(inputs))
    longest = max(pyarrow.compute.max(column).as_py() for column in lengths)
    fields = model_config.get_text_config().to_dict()
    for warning in generating.check_context("the model", fields, longest, vars(inputs.config)):
        if inputs.config.process_index == 0:
            print(f"warning: {warning}")


def _form_of(inputs: trl_training.TrainerInputs) -> Form:
    """Return the form that suits the rows of training and of evaluation."""

    def distinct(name: str) -> list[Any]:
        return [value for table in _tables(inputs) for value in table.column(name).unique().to_pylist()]

    return Form.of(distinct("is_text"), map(json.loads, distinct("column_names")))


def _stop_at_end_of_answer(trainer: Any, tokenizer: Any) -> None:
    """Make generation stop at the token with which the chat template ends an answer, and at any that the job adds."""
    sampling = trainer.generation_config
    given = sampling.eos_token_id if isinstance(sampling.eos_token_id, list) else [sampling.eos_token_id]
    sampling.eos_token_id = list(dict.fromkeys([*trainer.eos_token_ids, *given]))
    tokens.add_trained_stop_tokens(sampling, tokenizer)
    # trl has the stop tokens in three places: to generate, to override the model's own, and to cut the completions.
    trainer.eos_token_ids = trainer.generation_kwargs["eos_token_id"] = sampling.eos_token_id
