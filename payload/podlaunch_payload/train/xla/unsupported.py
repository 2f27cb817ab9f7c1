"""Refuses what the bundled trainer cannot do on XLA, before anything is billed."""

from podlaunch_payload.train import arguments
from podlaunch_payload.train.recipe import Recipe
from podlaunch_payload.yamlfile import Document


def check(recipe: Recipe, document: Document) -> None:
    args = recipe.args
    if recipe.method == "qlora":
        raise document.error(("train", "method"), "bitsandbytes does not run on XLA. Use `method: lora`.")
    arguments.refuse_for("xla", args, document)
    if args.get("max_length", 1) is None:
        raise document.error(("train", "args", "max_length"), "XLA needs rows of one length. Give a number of tokens.")
    if any(word in str(args.get("optim")) for word in ("8bit", "4bit", "paged", "fused", "bnb")):
        raise document.error(("train", "args", "optim"), "does not run on XLA. Use adamw_torch or adafactor.")
