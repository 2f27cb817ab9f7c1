"""The job's `train.data` section. It imports no heavy library, because the launcher loads it with every job."""

import dataclasses
import os
import re
from pathlib import Path
from typing import Annotated, Any

import pydantic
from pydantic import Field, PositiveInt

from podlaunch_payload import text
from podlaunch_payload.errors import InputError, nearest
from podlaunch_payload.locations import checked_url, is_url
from podlaunch_payload.train.data import globs, rows
from podlaunch_payload.train.data.columns import fold
from podlaunch_payload.train.data.formats import files
from podlaunch_payload.train.data.rows import is_local
from podlaunch_payload.train.objectives.base import Objective
from podlaunch_payload.yamlfile import ONE_OR_LIST, Document, KeyPath, StoredSection, setting

_HUB_ID = re.compile(r"[A-Za-z0-9][\w.-]*(/[\w.-]+)?")
_TEXT_KEYS = ("columns", "subset", "revision", "sheet", "encoding", "ignore")


class Data(StoredSection):
    later_keys = ("weight",)

    path: str = setting("Where the data is: a file, a folder, a glob, a bucket URL or the id of a data set on the Hub.")
    weight: Annotated[float, Field(gt=0)] | None = setting(
        "In a list of sources, this one's share of the rows drawn, relative to the other weights. Without any "
        "weights, every row is drawn once in an epoch.",
        None,
    )
    split: str = setting("The split to train on, for a Hub data set or a folder.", "train")
    subset: str | None = setting(
        "The configuration to use from a Hub data set, or the subfolder to use from a folder.", None
    )
    revision: str | None = setting("The branch, tag or commit of a Hub data set.", None)
    sheet: str | None = setting(
        "The sheet to read from an Excel workbook. The default is the one sheet that has rows.", None
    )
    encoding: str | None = setting(
        "The encoding of text files that have no byte-order mark. The default is UTF-8.", None
    )
    columns: dict[str, str] = setting(
        "Which of your fields holds the prompt, the completion and so on. Needed only if podlaunch does not recognise "
        "the names.",
        {},
    )
    ignore: Annotated[list[str], ONE_OR_LIST] = setting(
        "Fields of a row, and keys of a chat turn, that you leave out of training on purpose.", []
    )
    strict: bool = setting(
        "Whether it is an error if an unread field would change what the model learns. If false, it is a warning.", True
    )
    limit: PositiveInt | None = setting("Use only this many rows, from the start of the data.", None)
    eval: Annotated[Annotated[float, Field(gt=0)] | str | None, Field(union_mode="left_to_right")] = setting(
        "The evaluation data: a fraction or a number of rows to hold out, a file, a glob, or a Hub split. It is "
        "evaluated every `eval_steps` and at the end, which gives `eval_loss` and the objective's own figures, such "
        "as `eval_perplexity`.",
        None,
    )

    @pydantic.model_validator(mode="before")
    @classmethod
    def _expand_path(cls, value: Any) -> Any:
        return {"path": value} if isinstance(value, str) else value

    @pydantic.field_validator("subset", "revision", "sheet", "encoding", mode="before")
    @classmethod
    def _null_is_unset(cls, value: Any) -> Any:
        """Turn YAML's spellings of null into None. These keys are kept as typed, so that a sheet may be called 2024."""
        return None if value in ("", "null", "~") else value

    @pydantic.field_validator("path", mode="before")
    @classmethod
    def _refuse_list(cls, value: Any) -> Any:
        if isinstance(value, list):
            raise ValueError("a source has one path. For several sources, write `data: [A, B]`")
        return value

    @pydantic.field_validator("encoding")
    @classmethod
    def _check_encoding(cls, name: str | None) -> str | None:
        try:
            "a".encode(name or "utf-8")
        except (LookupError, UnicodeError):
            raise ValueError(f"'{name}' is not an encoding. Usual ones are cp949, cp932, gbk and cp1252") from None
        return name

    def held_out(self, total: int) -> int:
        """Return how many of this source's `total` rows are held out for evaluation."""
        return rows.held_out(self.eval, total) if isinstance(self.eval, float) else 0

    def held_out_of_usable(self, usable_rows: int) -> int:
        """Like `held_out`, for the rows that tokenizing has left. Raise InputError if none remains for training."""
        if (held := self.held_out(usable_rows)) >= usable_rows:
            raise InputError(f"{self.path}: `eval` leaves none of {usable_rows} usable rows to train on. Lower it.")
        return held

    def training(self, objective: Objective) -> rows.Source:
        return rows.Source(
            self.path,
            self.columns,
            self.limit,
            self.split,
            self.subset,
            self.revision,
            self.sheet,
            self.encoding,
            tuple(self.ignore),
            self.strict,
            also_read=self.eval if isinstance(self.eval, str) else None,
            objective=objective,
        )

    def evaluation(self, objective: Objective) -> rows.Source | None:
        """Return the source of the evaluation rows.

        None if there are none, or they are held out of the training rows.
        """
        if not isinstance(self.eval, str):
            return None
        if is_local(self.eval) or is_url(self.eval):
            return rows.Source(
                self.eval,
                self.columns,
                encoding=self.encoding,
                ignore=tuple(self.ignore),
                strict=self.strict,
                is_evaluation=True,
                objective=objective,
            )
        return dataclasses.replace(
            self.training(objective), split=self.eval, limit=None, also_read=self.split, is_evaluation=True
        )


# With a discriminator, pydantic reports only the errors of the form that the user wrote.
OneOrMore = Annotated[
    Annotated[Data, pydantic.Tag("one source")] | Annotated[list[Data], pydantic.Tag("a list")],
    pydantic.Discriminator(lambda value: "a list" if isinstance(value, list) else "one source"),
]


def is_text(keys: KeyPath) -> bool:
    """Return whether a key's value is kept as typed, and not converted to a number or a boolean."""
    names = [key for key in keys[2:] if not str(key).isdecimal()]  # without a source's place in the list
    return keys[:2] == ("train", "data") and bool(names) and names[0] in _TEXT_KEYS


def validate(
    data: Data,
    keys: KeyPath,
    objective: Objective,
    document: Document,
    check_rows: bool = True,
    check_keys: bool = True,
    cache: Path | None = None,
) -> Data:
    """Check the source that the job has at `keys`, and return it with absolute local paths.

    `check_rows` reads every local row, and `check_keys` refuses keys that have no effect. Ranks on a host do neither:
    the launcher has done both, or else the run began under a release that allowed more. `cache` is as for
    `rows.check`.
    """
    for part in data.columns:
        if part not in objective.parts:
            problem = f"{part!r:.80} is not a choice. {nearest(part, objective.parts)}"
            raise document.error((*keys, "columns", part), problem)
    if isinstance(data.eval, float) and data.eval > 1 and not data.eval.is_integer():
        raise document.error((*keys, "eval"), "give a fraction below 1, or a whole number of rows.")
    located: dict[str, Any] = {"path": _locate_rows(data.path, (*keys, "path"), document)}
    path = located["path"]
    is_file = _names_files(path)
    # `eval` names a split, unless the data is a file or a glob, or `eval` looks like a path.
    if isinstance(data.eval, str) and (is_file or re.search(r"[/*]", data.eval) or files.reader_of(data.eval)):
        located["eval"] = _locate_rows(data.eval, (*keys, "eval"), document, must_be_local=True)
    validated = data.model_copy(update=located)
    if check_keys:
        _check_keys_apply(validated, keys, is_file, document)
        _check_columns(validated, objective, keys, document)
    if check_rows:
        _check_rows(validated, keys, objective, document, cache)
    return validated


def locate(location: str, keys: KeyPath, document: Document, must_be_local: bool = False) -> str:
    """Return a location as a checked URL, an absolute path or a Hub id."""
    if is_url(location):
        return _located_url(location, keys, document)
    if not location.strip():
        raise document.error(keys, "is empty. Give a local path or a Hub id.")
    path = (document.path.parent / Path(location).expanduser()).absolute()
    if path.exists():
        return str(path)
    # Nothing exists there. Unless the location looks like a path, it is taken for a Hub id.
    is_path = "/" in location and path.parent.is_dir()
    if must_be_local or is_path or files.reader_of(location) or not _HUB_ID.fullmatch(location):
        raise document.error(keys, text.missing_path(path))
    return location


def _locate_rows(location: str, keys: KeyPath, document: Document, must_be_local: bool = False) -> str:
    """Like `locate`, but the location may also be a glob, which must match a data file."""
    if is_url(location):
        return _located_url(location, keys, document, may_be_glob=True)
    path = str((document.path.parent / os.path.expanduser(location)).absolute())
    if not (glob := globs.of_path(path)):
        return locate(location, keys, document, must_be_local)
    try:
        globs.select(glob)
    except InputError as error:
        raise document.error(keys, str(error)) from None
    return path


def _located_url(location: str, keys: KeyPath, document: Document, may_be_glob: bool = False) -> str:
    try:
        return checked_url(location, may_be_glob)
    except ValueError as error:
        raise document.error(keys, f"{error} Give one of those, a local path or a Hub id.") from None


def _names_files(location: str) -> bool:
    """Return whether a location is a file or a glob, and so has no splits."""
    if is_url(location):
        return bool(files.reader_of(location)) or "*" in location
    return is_local(location) and not Path(location).is_dir()


def _check_keys_apply(data: Data, keys: KeyPath, is_file: bool, document: Document) -> None:
    """Refuse a key that has no effect on this kind of source."""
    is_on_hub = not is_local(data.path) and not is_url(data.path)
    may_be_workbook = files.is_workbook(data.path) or not files.reader_of(data.path)
    for key, is_given, applies, needed in (
        ("revision", data.revision, is_on_hub, "a Hub set"),
        ("subset", data.subset, not is_file, "a Hub set or a folder"),
        ("split", data.split != "train", not is_file, "a Hub set or a folder (`limit` takes a file's first rows)"),
        ("sheet", data.sheet, may_be_workbook if is_file else not is_on_hub, "a workbook"),
    ):
        if is_given and not applies:
            raise document.error((*keys, key), f"has an effect only on {needed}. Remove it.")


def _check_columns(data: Data, objective: Objective, keys: KeyPath, document: Document) -> None:
    """Refuse a mapping that no row could follow."""
    for part, name in data.columns.items():
        if fold(name) in map(fold, data.ignore):
            raise document.error((*keys, "ignore"), f"'{name}' is also columns.{part}. Keep one of the two.")
    if conflict := objective.conflicting_parts(data.columns):
        raise document.error(
            (*keys, "columns", conflict[0]),
            f"has no effect beside columns.{conflict[1]}. Remove one of the two.",
        )


def _check_rows(data: Data, keys: KeyPath, objective: Objective, document: Document, cache: Path | None) -> None:
    try:
        if (evaluation := data.evaluation(objective)) and is_local(evaluation.location):
            rows.check(evaluation, cache=cache)
        total = rows.check(data.training(objective), cache=cache).rows if is_local(data.path) else None
    except InputError as error:
        if isinstance(keys[-1], int):  # the advice names keys of `train.data`, which belong in this item of the list
            raise document.error(keys, str(error)) from None
        raise
    if total and data.held_out(total) >= total:
        raise document.error((*keys, "eval"), f"leaves none of {total} rows to train on. Lower it.")
