"""The job's `train.lora` section. It imports no heavy library: the launcher loads it with every job."""

import re
from typing import Annotated

from pydantic import Field, PositiveInt

from podlaunch_payload.yamlfile import ONE_OR_LIST, Document, StoredSection, setting

# What the common architectures call their embedding and their head.
_EMBEDDING_NAMES = frozenset(("embed_tokens", "wte", "embed_in", "word_embeddings"))
_HEAD_NAMES = frozenset(("lm_head", "embed_out"))
WITHOUT_SHARDED_WEIGHTS = (
    "To train the whole embedding and head, which can be sharded, set train.lora.modules_to_save: "
    "[embed_tokens, lm_head]."
)


class Lora(StoredSection):
    later_keys = ("modules_to_save", "use_dora", "use_rslora")

    r: PositiveInt = setting("The rank of the adapter's matrices.", 8)
    alpha: Annotated[float, Field(gt=0)] = setting(
        "The scaling factor. The adapter's update is multiplied by `alpha / r`.", 16
    )
    dropout: Annotated[float, Field(ge=0, lt=1)] = setting(
        "The dropout probability on the adapter's input. The Keras trainer applies no dropout.", 0.05
    )
    target_modules: str | list[str] = setting(
        "The layers to adapt: a list of their names, or a regular expression.", "all-linear"
    )
    modules_to_save: Annotated[list[str], ONE_OR_LIST] = setting(
        "Modules that are trained whole beside the adapter, and saved with it, such as `embed_tokens` or `lm_head`.", []
    )
    use_dora: bool = setting("Whether to train DoRA, which also learns the length of each row of a weight.", False)
    use_rslora: bool = setting("Whether to scale the update by `alpha / sqrt(r)`, which suits high ranks.", False)

    @property
    def saves_embeddings(self) -> bool:
        """Whether the embedding or the head is among `modules_to_save`."""
        return _names_any(self.modules_to_save, _EMBEDDING_NAMES | _HEAD_NAMES)

    def refuse_adapter_on_head(self, document: Document) -> None:
        """Raise InputError if the head gets an adapter. trl's trainers refuse that only on a host."""
        if self._adapts(_HEAD_NAMES, "lm_head"):
            problem = "trl's loss reads the head's weights directly, so an adapter on it would not be trained."
            advice = "Remove lm_head. To train it whole, list it under train.lora.modules_to_save."
            raise document.error(("train", "lora", "target_modules"), f"{problem} {advice}")

    def check_for_special_tokens(self, document: Document) -> None:
        """Raise InputError if the adapter could not train the embeddings of `train.special_tokens`."""
        if _names_any(self.modules_to_save, _EMBEDDING_NAMES) != _names_any(self.modules_to_save, _HEAD_NAMES):
            problem = (
                "train.special_tokens have to be trained in both the embedding and the head, and this lists only one. "
                "List both, as in [embed_tokens, lm_head], or neither, which trains only the tokens' rows."
            )
            raise document.error(("train", "lora", "modules_to_save"), problem)
        if self._adapts(_EMBEDDING_NAMES, "model.embed_tokens"):
            problem = "peft cannot train the rows of train.special_tokens in an embedding that has an adapter."
            raise document.error(("train", "lora", "target_modules"), f"{problem} Leave the embedding out.")

    def _adapts(self, names: frozenset[str], usual_path: str) -> bool:
        """Return whether the module of one of these names gets an adapter. A pattern is tried on its usual path."""
        if _names_any(self.modules_to_save, names):  # peft puts no adapter on a module that it trains whole
            return False
        if isinstance(self.target_modules, list):
            return _names_any(self.target_modules, names)
        try:
            return bool(re.fullmatch(self.target_modules, usual_path))
        except re.error:  # the plan reports that
            return False


def _names_any(modules: list[str], names: frozenset[str]) -> bool:
    return any(module.rpartition(".")[2] in names for module in modules)
