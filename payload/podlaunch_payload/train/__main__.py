"""`python -m podlaunch_payload.train job.yaml`: trains a job's `train` section on this machine."""

import argparse
import os
import sys
from pathlib import Path

from podlaunch_payload import startup
from podlaunch_payload.errors import InputError
from podlaunch_payload.train import recipe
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
    parser.add_argument("--local_rank", help=argparse.SUPPRESS)  # DeepSpeed's launcher adds it
    options = parser.parse_args()

    document = Document(options.job, recipe.is_text).load()
    by_hand = "LAUNCH_RUN" not in os.environ
    if not by_hand:
        _drop_unused_precision(document)
    given = document.validate(recipe.Recipe, ("train",))
    settled = recipe.settle(given, document, check_arguments=False, check_rows=by_hand, check_keys=by_hand)
    if by_hand:
        settled = _with_deepspeed_values(settled)
        options.output.mkdir(parents=True, exist_ok=True)
        os.environ["LAUNCH_METRICS"] = str(options.output / "metrics.jsonl")
        startup.install()
    if options.resume_from:
        os.environ["LAUNCH_RESUME_FROM"] = options.resume_from

    # The trainers are slow to import, so that waits until the job is known to be good.
    name = options.model_name or settled.model
    if options.keras:
        from podlaunch_payload.train.keras import loop

        loop.train(settled, options.output, name)
    else:
        from podlaunch_payload.train import trl_training

        trl_training.train(settled, options.output, options.deepspeed, name)


def _drop_unused_precision(document: Document) -> None:
    """Removes `bfloat16` from a DeepSpeed file.

    Only a run of an earlier release sends it. It had no effect there, and the checkpoint depends on that.
    """
    if isinstance(own := (document.data["train"].get("strategy") or {}).get("deepspeed"), dict):
        own.pop("bfloat16", None)


def _with_deepspeed_values(given: recipe.Recipe) -> recipe.Recipe:
    """Moves a DeepSpeed file's numbers into the arguments, as `launch run` does before it sends a job."""
    if not given.strategy or not (own := given.strategy.own_config()):
        return given
    config, args = matching.moved(own, given.args)
    args |= matching.batch_arguments(config, args, int(os.environ.get("WORLD_SIZE", "1")))
    return given.model_copy(update={"strategy": recipe.Strategy(deepspeed=config), "args": args})


if __name__ == "__main__":
    try:
        main()
    except InputError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
