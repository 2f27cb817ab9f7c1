"""The Keras trainer's loop: steps, metrics, evaluations and saves."""

import dataclasses
import math
import os
from pathlib import Path
from typing import Any

import jax
import keras
import transformers

from podlaunch_payload.errors import InputError
from podlaunch_payload.train import rescaling, savedconfig, step_stats
from podlaunch_payload.train.data import dataset, tokenizer, tokens
from podlaunch_payload.train.jax import checkpoints, metrics
from podlaunch_payload.train.keras import batches, gemma, weights
from podlaunch_payload.train.keras import steps as learner
from podlaunch_payload.train.keras.adapter import Adapter
from podlaunch_payload.train.keras.settings import Settings, steps_of
from podlaunch_payload.train.keras.trackers import Trackers
from podlaunch_payload.train.metrics import note_step
from podlaunch_payload.train.patches import rehearsal
from podlaunch_payload.train.recipe import Lora, Recipe


def train(recipe: Recipe, output: Path, model_name: str) -> None:
    tuning = Tuning(recipe, model_name)
    tuning.run()
    tuning.write_model(output / "model")
    tuning.say_what_differs()


def _settings_of(recipe: Recipe) -> Settings:
    """A run keeps its global batch on another number of devices."""
    args, devices = Settings(**recipe.args), jax.device_count()
    if rehearsal.is_on():
        args = args.model_copy(update=rehearsal.shortened(args.model_dump()))
    before = int(os.environ.get(rescaling.FIRST_RANKS_VARIABLE) or devices)
    each, rounds = rescaling.rescale(
        args.per_device_train_batch_size, args.gradient_accumulation_steps, before, devices
    )
    return args.model_copy(update={"per_device_train_batch_size": each, "gradient_accumulation_steps": rounds})


class Tuning:
    def __init__(self, recipe: Recipe, model_name: str) -> None:
        self._base, config = Path(recipe.model), weights.config_of(Path(recipe.model))
        self._args = args = _settings_of(recipe)
        self._tokenizer = transformers.AutoTokenizer.from_pretrained(recipe.model)
        self._base_settings = savedconfig.Base(recipe, self._tokenizer)
        tokenizer.configure(self._tokenizer, recipe.args)
        self._training, self._evaluation = dataset.build(recipe, self._tokenizer, args.max_length, args.seed)
        batch = args.per_device_train_batch_size * args.gradient_accumulation_steps * jax.device_count()
        self._order = batches.Order(len(self._training), batch, args.seed, args.dataloader_drop_last)
        epoch = self._order.epoch_steps
        self._steps = args.max_steps if args.max_steps > 0 else math.ceil(args.num_train_epochs * epoch)

        self._mesh = gemma.distribute(config.get_text_config())
        is_narrow = jax.default_backend() != "cpu" if args.bf16 is None else args.bf16
        with weights.Weights(self._base) as stored:
            backbone = gemma.load(config.get_text_config(), stored, "bfloat16" if is_narrow else "float32")
        keras.utils.set_random_seed(args.seed)
        self._adapter = Adapter(backbone, recipe.lora or Lora(), config, model_name)
        self._learner = learner.Learner(backbone, self._adapter.variables, self._mesh, args)
        mesh = " x ".join(f"{size} {axis}" for axis, size in self._mesh.shape.items())
        _say(f"Training on {len(self._training)} rows; devices: {mesh}; global batch: {batch}")

    def run(self) -> None:
        args, clock = self._args, step_stats.StepClock()
        done, saved = checkpoints.restore(self._checkpoint(0, _Tally()))
        self._check_position(done, saved["data"])
        self._learner.state, tally = saved["learner"], _Tally(**saved["tally"])
        named = args.report_to if isinstance(args.report_to, list) else [args.report_to]
        self._trackers = Trackers([] if jax.process_index() else list(named), done)
        for step in range(done + 1, self._steps + 1):
            rehearsal.hold_after(step - 1)
            clock.begin()
            rate = learner.rate_after(step - 1, self._steps, args)
            rows = self._feed(self._training, self._order.rows_after(step - 1), args.per_device_train_batch_size)
            loss, norm, read = self._learner.step(rows, rate)
            tally = _Tally(tally.tokens + read, tally.loss + loss, tally.steps + 1)
            clock.end()
            note_step(step)
            if self._is_due(step, "steps", args.logging_steps):
                shown = {"loss": tally.loss / tally.steps, "grad_norm": norm, "learning_rate": rate}
                shown |= {"epoch": step / self._order.epoch_steps, "num_tokens": tally.tokens}
                gauged = {
                    "step_seconds": clock.usual(),
                    "peak_memory": step_stats.peak_memory(),
                    "max_steps": self._steps,
                }
                self._log(step, shown, gauged)
                tally = _Tally(tally.tokens)
            if self._evaluation is not None and self._is_due(step, args.eval_strategy or "steps", args.eval_steps):
                self._evaluate(step, self._evaluation)
            is_due = self._is_due(step, args.save_strategy, args.save_steps)
            if args.save_strategy != "no" and (checkpoints.must_save(step, is_due) or is_due):
                checkpoints.save(step, self._checkpoint(step, tally), self.write_model)
        self._trackers.close()

    def write_model(self, folder: Path) -> None:
        if jax.process_index():
            return
        self._adapter.save(self._learner.state["adapter"], folder)
        self._tokenizer.save_pretrained(folder)
        self._generation_config().save_pretrained(folder)

    def say_what_differs(self) -> None:
        for line in self._base_settings.differences(None, self._generation_config(), self._tokenizer):
            _say(line)

    def _generation_config(self) -> Any:
        has_own = (self._base / "generation_config.json").exists()
        generation = transformers.GenerationConfig.from_pretrained(self._base, *() if has_own else ["config.json"])
        tokens.stop_where_trained_to(generation, self._tokenizer)
        return generation

    def _checkpoint(self, step: int, tally: "_Tally") -> dict[str, Any]:
        epoch, row = self._order.position(step)
        data = {"epoch": epoch, "row": row, "rows": self._order.rows}
        return {"learner": self._learner.state, "tally": dataclasses.asdict(tally), "data": data}

    def _check_position(self, step: int, saved: dict[str, int]) -> None:
        if saved != (now := self._checkpoint(step, _Tally())["data"]):
            raise InputError(
                f"checkpoint {step} is at {saved} in the data, and this job at {now}. Resume with --step 0."
            )

    def _log(self, step: int, shown: dict[str, float], more: dict[str, Any]) -> None:
        metrics.log(step, **shown, **more)
        self._trackers.log(step, shown)
        _say(f"step {step}: {', '.join(f'{name} {value:.4g}' for name, value in shown.items())}")

    def _is_due(self, step: int, strategy: str, amount: float | None) -> bool:
        every = self._order.epoch_steps if strategy == "epoch" else steps_of(amount or 0, self._steps)
        return step == self._steps or (strategy != "no" and every > 0 and step % every == 0)

    def _feed(self, rows: Any, chosen: Any, per_device: int) -> learner.Batches:
        return batches.feed(rows, chosen, per_device * jax.device_count(), self._args.max_length, self._mesh)

    def _evaluate(self, step: int, rows: Any) -> None:
        def telling_of_progress(fed: learner.Batches) -> learner.Batches:
            for batch in fed:
                note_step(step)
                yield batch

        fed = self._feed(rows, range(len(rows)), self._args.per_device_eval_batch_size)
        loss = self._learner.loss(telling_of_progress(fed))
        self._log(step, {"eval_loss": loss, "eval_perplexity": math.exp(min(loss, 700))}, {})


@dataclasses.dataclass(frozen=True)
class _Tally:
    """The tokens of the whole run, and the losses since the last record."""

    tokens: int = 0
    loss: float = 0.0
    steps: int = 0


def _say(message: str) -> None:
    if jax.process_index() == 0:
        print(message)
