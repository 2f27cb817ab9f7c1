"""`python -m podlaunch_payload.train job.yaml`: trains a job's `train` section on this machine."""

import argparse
import os
import sys
from pathlib import Path

from podlaunch_payload import startup
from podlaunch_payload.errors import InputError
from podlaunch_payload.locations import is_run
from podlaunch_payload.startup import guard
from podlaunch_payload.train import importing, recipe
from podlaunch_payload.train.dsconfig import matching
from podlaunch_payload.yamlfile import Document


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m podlaunch_payload.train", description=__doc__)
    parser.add_argument("job", type=Path)
    parser.add_argument("--output", type=Path, default=os.environ.get("LAUNCH_OUTPUT_DIR", "output"))
    parser.add_argument("--resume-from", help="a checkpoint-N folder")
    parser.add_argument("--deepspeed", action="store_true", help="use ZeRO; start this with `deepspeed`")
    parser.add_argument("--keras", action="store_true", help="train with Keras on JAX")
    parser.add_argument("--model-name", help="the base model's name as an adapter should record it")
    parser.add_argument("--adapter", type=Path, help="the folder of an adapter to train further")
    parser.add_argument("--local_rank", help=argparse.SUPPRESS)  # DeepSpeed's launcher adds it
    options = parser.parse_args()
    guard.fail_loudly()  # the built-in trainer relies on every patch

    document = Document(options.job, recipe.is_text).load()
    # Under `launch run`, the launcher has checked the job and has set up the metrics and the patches.
    is_standalone = "LAUNCH_RUN" not in os.environ
    if not is_standalone:
        _drop_unused_precision(document)
        _drop_default_dropout(document)
    loaded = document.validate(recipe.Recipe, ("train",))
    validated = recipe.validate(
        loaded, document, check_arguments=False, check_rows=is_standalone, check_keys=is_standalone
    )
    for key, location in validated.locations().items():
        if is_run(location):
            raise InputError(f"{key}: only `launch run` finds an earlier run's model. Name a folder here.")
    if is_standalone:
        validated = _with_deepspeed_values(validated)
        options.output.mkdir(parents=True, exist_ok=True)
        os.environ["LAUNCH_METRICS"] = str(options.output / "metrics.jsonl")
        startup.install()
    if options.resume_from:
        os.environ["LAUNCH_RESUME_FROM"] = options.resume_from

    # The trainers are slow to import, so that waits until the job has passed its checks.
    model_name = options.model_name or validated.model
    if options.keras:
        with importing.without_garbage_collection():
            from podlaunch_payload.train.keras import loop

        loop.train(validated, options.output, model_name)
    else:
        with importing.without_garbage_collection():
            from podlaunch_payload.train import trl_training

        trl_training.train(validated, options.output, options.deepspeed, model_name, options.adapter)


def _drop_unused_precision(document: Document) -> None:
    """Remove the `bfloat16` section from the job's DeepSpeed configuration.

    Only a run that an earlier release started has it. It had no effect in that release, and the run's checkpoints
    depend on that.
    """
    own_config = (document.data["train"].get("strategy") or {}).get("deepspeed")
    if isinstance(own_config, dict):
        own_config.pop("bfloat16", None)


def _drop_default_dropout(document: Document) -> None:
    """Remove a `lora.dropout` that has its default. The launcher writes every key, and a warning takes it as given."""
    lora = document.data["train"].get("lora") or {}
    if lora.get("dropout") == recipe.Lora().dropout:
        del lora["dropout"]


def _with_deepspeed_values(loaded: recipe.Recipe) -> recipe.Recipe:
    """Move a DeepSpeed file's numbers into the arguments, as `launch run` does before it sends a job."""
    own_config = loaded.strategy.own_config() if loaded.strategy else None
    if not own_config:
        return loaded
    config, args = matching.move_to_arguments(own_config, loaded.args)
    args |= matching.batch_arguments(config, args, int(os.environ.get("WORLD_SIZE", "1")))
    return loaded.model_copy(update={"strategy": recipe.Strategy(deepspeed=config), "args": args})


if __name__ == "__main__":
    try:
        main()
    except InputError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
