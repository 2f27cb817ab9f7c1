"""What an objective has to provide. The launcher imports every objective, so none may import torch."""

import abc
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from podlaunch_payload.errors import InputError
from podlaunch_payload.train import fields
from podlaunch_payload.train.data import shapes
from podlaunch_payload.train.data.columns import Columns, conflicting_parts
from podlaunch_payload.train.data.tokens import Encoded
from podlaunch_payload.train.data.turns import Row, TokenIds
from podlaunch_payload.train.data.unused import IgnoreList, Unused
from podlaunch_payload.yamlfile import Document

if TYPE_CHECKING:
    from podlaunch_payload.train.recipe import Recipe

# The default of trl's configs.
_DEFAULT_MAX_LENGTH = 1024


@dataclass
class ParseContext:
    """The settings and the state that all rows of one source are parsed with."""

    columns: Columns  # `train.data.columns`
    ignore: IgnoreList
    strict: bool
    unused: Unused  # the parser adds each value that it does not read
    previous_layout: Columns = field(default_factory=dict)


@dataclass(frozen=True)
class EncodedRow:
    """A tokenized row."""

    # What passes through the model. `launch data` counts these, and shows each under its name, which may be empty.
    sequences: Mapping[str, Encoded]
    # The row of the trainer's data set. Each value is a list of integers or a scalar.
    columns: Mapping[str, Any]


@dataclass(frozen=True)
class Generation:
    """How the model generates the completions that it is trained on. A device's batch then counts completions."""

    max_tokens: int  # of one completion
    completions_per_prompt: int = 1
    # How many batches each device generates at once. A job gives either that number, or the completions of all
    # devices together. If it gives neither, they are the batches of one step.
    batches: int | None = None
    completions: int | None = None
    uses: int = 1  # how often each completion is trained on
    gathers_weights: bool = True  # whether ZeRO-3 gathers the whole model on each device while it generates


@dataclass(frozen=True)
class Cost:
    """The work that one row causes. Sizing computes memory and time from it."""

    sequences_per_row: int = 1
    # The trained model, and each frozen copy of it, such as a reference model. A teacher is not a copy.
    model_copies: int = 1
    # Forward passes without gradients, each time that a sequence is trained on. An adapter's reference model needs
    # such a pass, but no copy. A teacher's pass is not among them.
    extra_forward_passes: int = 0
    scores_itself: bool = False  # whether the trained model makes any of those passes, and not only a frozen copy
    # The passes that a sequence needs only once: before training or, for a completion, after it is generated.
    single_forward_passes: int = 0
    single_pass_batch: int | None = None  # the rows in a batch of those passes, if not those of a training batch
    pass_name: str = "reference pass"  # what a plan calls the memory of both kinds of pass
    # Whether the loss is computed a tile at a time, so that the logits of a whole batch never exist at once.
    has_tiled_loss: bool = False
    # The 32-bit copies of a tile that the backward pass holds at once on a CPU, where trl has no kernel for it. They
    # are seven results of operations on the tile, and a mask.
    cpu_tile_copies: float = 7.25
    # The GiB that a rank on a CPU needs beside its tensors: 0.6 for Python and its libraries, and gaps in the heap.
    cpu_runtime: float = 0.75
    # Whether ZeRO-3's gradient of the largest module is added to the peak of the loss, as a margin. It does not exist
    # yet at that point, apart from the head's, which the loss counts itself.
    has_gradient_margin: bool = False
    has_dropout: bool = True  # False if the trainer turns the model's dropout layers off
    generation: Generation | None = None
    teacher_width: int | None = None  # the bytes of a teacher's weight, if the job chooses its precision
    # Whether the reference model follows the trained one, so that checkpoints hold it too.
    has_moving_reference: bool = False
    # Whether the loss compares the rows of a device's batch, so that a smaller batch with more accumulation changes it.
    depends_on_batch: bool = False
    min_batch: int = 1  # the fewest rows that a device's batch may have
    summary: str = ""  # how a plan describes this work


def describe_reference(is_adapter: bool, moves: bool) -> str:
    """Return what a job's reference model is, for `Cost.summary`."""
    if is_adapter:
        return "the reference model shares the adapter's base model, so it needs no copy"
    return f"the reference model is a second copy{', which follows the trained model' if moves else ''}"


class Objective(abc.ABC):
    """One value of `train.objective`. The type of a parsed row is the objective's own choice."""

    name: str
    # The keys that `train.data.columns` may have.
    parts: tuple[str, ...]
    # What its rows hold. An error in another objective's data of this shape names this objective.
    shape: shapes.Shape | None = None
    # The names of the engines that it runs under, or None for all.
    engines: frozenset[str] | None
    # A sentence that says why it runs under no others.
    engine_limit = ""
    # The class in trl whose fields `train.args` holds.
    config_class: str
    # The releases that its trainer cannot be imported without, as requirements.
    needs: tuple[str, ...] = ()
    # The `train.args` that change a row's tokens.
    token_arguments: tuple[str, ...]
    # "module:function". The function takes `trl_training.TrainerInputs`, and returns a transformers Trainer.
    trainer: str
    # What each trainer does with each of `train.args`.
    field_rules = fields.Rules()
    # The `train.args` that podlaunch applies itself, and that `config_class` may lack, each with its types.
    own_fields: Mapping[str, list[str]] = {"chat_template_path": ["null", "str"]}
    # The keys of `train` that only this objective reads.
    own_keys: tuple[str, ...] = ()
    # False if a row is only a prompt, and the model generates the answers that it learns from.
    rows_have_answers = True

    def __repr__(self) -> str:
        return self.name  # cache keys are made from this, so it must be the same in every process

    @abc.abstractmethod
    def is_header(self, names: Sequence[str], columns: Columns) -> bool:
        """Return whether a table's row with these cells is its header."""

    @abc.abstractmethod
    def parse_row(self, place: str, fields: dict[str, Any], context: ParseContext) -> tuple[Any, Columns]:
        """Return the parsed row, and which field each of its parts came from.

        Raises InputError if the row cannot be used. The caller adds `place` to the message.
        """

    @abc.abstractmethod
    def sequences(self, row: Any) -> Sequence[Row | TokenIds]:
        """Return the conversations or texts that a parsed row becomes. Sizing counts their tokens."""

    @abc.abstractmethod
    def encoder(
        self, tokenizer: Any, args: Mapping[str, Any], max_length: int | None
    ) -> Callable[[Any, Columns], EncodedRow]:
        """Return a function that tokenizes a result of `parse_row`."""

    @abc.abstractmethod
    def cost(self, args: Mapping[str, Any], is_adapter: bool) -> Cost:
        """Return the work that one row causes in a job with these `train.args`."""

    def has_shape(self, fields: Mapping[str, Any]) -> bool:
        """Return whether a row's field names show that it is meant for this objective."""
        return self.shape is not None and shapes.of(fields) is self.shape

    def conflicting_parts(self, columns: Columns) -> tuple[str, str] | None:
        """Return a mapped part that no row could use, and the mapped part that rules it out. None if there is none."""
        return conflicting_parts(columns)

    def validate(self, recipe: "Recipe", document: Document) -> "Recipe":
        """Refuse settings that the objective cannot train with, and return the recipe with its own paths absolute."""
        return recipe

    def batch_problem(
        self, args: Mapping[str, Any], ranks: int, rows: int | None = None, evaluates: bool = False
    ) -> str | None:
        """Return why the batch of these `train.args` cannot work on `ranks` ranks, with the next step. None if it can.

        `rows` is the number of training rows, if it is known.
        """
        return None

    def unused_arguments(self, args: Mapping[str, Any]) -> dict[str, str]:
        """Return the fields that have no effect, given the job's other `train.args`. Each has the reason."""
        return {}

    def warnings(self, recipe: "Recipe") -> list[str]:
        """Return the objective's own warnings about a recipe, such as of a key that it leaves unused."""
        return []

    def data_warnings(self, counts: Mapping[str, int], args: Mapping[str, Any]) -> list[str]:
        """Return warnings about the training rows as a whole. `counts` has an epoch's sequences, by their names."""
        return []

    def default_args(self, args: Mapping[str, Any], method: str) -> dict[str, Any]:
        """Return the trainer arguments whose defaults differ from trl's, for a job with these `train.args`."""
        return {}

    def length_limit(self, args: Mapping[str, Any]) -> int | None:
        """Return how many of a sequence's first tokens the trainer keeps, or None if it keeps the sequence's end."""
        if args.get("packing"):
            if args.get("packing_strategy", "bfd") != "bfd":  # of trl's strategies, only this one cuts long rows
                return None
        elif args.get("truncation_mode") == "keep_end":
            return None
        limit = args.get("max_length", _DEFAULT_MAX_LENGTH)
        if limit is not None and (not isinstance(limit, int) or limit < 1):
            raise InputError(
                f"train.args.max_length: {limit!r:.60} is not a number of tokens. Give one above 0, or null."
            )
        return limit

    @property
    def fields_file(self) -> Path:
        """The saved output of `python -m podlaunch_payload.train.arguments NAME`."""
        return Path(__file__).with_name(f"{self.name}_fields.json")

    def pinned_fields(self) -> dict[str, dict[str, list[str]]]:
        """Return the types and choices of each field that `config_class` has in the pinned trl, and of its own."""
        own = {name: {"types": types, "choices": []} for name, types in self.own_fields.items()}
        return own | dict(json.loads(self.fields_file.read_text()))
