"""`Slice`: how a user describes a slice that is not just a name."""

import os
from collections.abc import Collection, Mapping, Set
from dataclasses import KW_ONLY, dataclass, fields, replace
from functools import partial
from typing import Any, TypeAlias

from ...errors import UserError, check_choice
from ...sources.paths import PathsLike
from ...tokens.hub_corpus import HubCorpus
from .base import Protocol
from .documents import Grouping
from .named import SLICES
from .split import SplitStream
from .stream import Stream
from .texts import Text, open_files, open_given


@dataclass(frozen=True)
class Slice:
    """Your own text to score, or a named slice that is read from elsewhere.

    Give one of `text`, `path` and `split`, or none for a named slice. Documents are joined by a
    blank line and tokenized as one string, with the tokenizer's default special tokens. A split
    keeps its DataModule's tokens. A mapping with these keys serves as well.

    Args:
        name: Its key in the results and in the logs.
        text: A document, or a list of them.
        path: A file, a folder, a glob or a list of them, in any format that `TextFilesDM` reads.
        text_column: With `path`, the field or column that holds a document's text.
        quoting: With `path`, False if quotes in CSV and TSV files are ordinary text.
        protocol: With `text` or `path`, a named slice whose way of joining and cutting to follow.
        group_by: With `path`, the field or column by which `by_group` sums the documents.
        split: "train", "val" or "test" of `data`.
        data: A DataModule. In `PerplexityCallback`, None is the Trainer's own.
        repo: For a named slice, another repository with its layout, or a folder with a copy.
        revision: For a named slice, a branch, tag or commit. By default, the latest.
    """

    name: str
    _: KW_ONLY
    text: str | list[str] | None = None
    path: PathsLike | None = None
    text_column: str = "text"
    quoting: bool | None = None
    protocol: str | None = None
    group_by: str | None = None
    split: str | None = None
    data: Any = None
    repo: str | os.PathLike[str] | None = None
    revision: str | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name:
            raise UserError(f'name={self.name!r} is not valid. Pass a name such as "notes".')
        if self.split is not None or self.data is not None:
            check_choice("split", self.split, ("train", "val", "test"))
        is_listed = isinstance(self.text, Collection | None)
        if not is_listed or isinstance(self.text, Mapping | Set | bytes):
            raise UserError(
                f'Slice "{self.name}": text= is a {type(self.text).__name__}. Pass a string or a '
                "list of strings, or path= for a file."
            )
        given = [key for key in ("text", "path", "split") if getattr(self, key) is not None]
        if self.protocol is not None:
            check_choice("protocol", self.protocol, SLICES)
            if self.text is None and self.path is None:
                raise UserError(
                    f'Slice "{self.name}": protocol= is for your own text. Pass path= or text=.'
                )
        if self.group_by is not None and (self.path is None or not isinstance(self.group_by, str)):
            raise UserError(
                f'Slice "{self.name}": group_by={self.group_by!r} must name a column of the files '
                "in path=. Pass both."
            )
        if not given:
            check_choice("slice", self.name, SLICES)
        elif self.name in SLICES:
            raise UserError(
                f'"{self.name}" is a standard slice, so it takes no {given[0]}=. Give your slice '
                f'another name and protocol="{self.name}", or pass repo= to read a copy of the '
                "standard one."
            )
        elif len(given) > 1 or self.repo or self.revision:
            raise UserError(
                f'Slice "{self.name}" has more than one source. Pass one of text=, path= and '
                "split=; repo= and revision= are for the standard slices."
            )

    def _protocol(self, trainers_data: object = None) -> Protocol:
        if self.name in SLICES:
            named = SLICES[self.name]
            return replace(named, text=relocated(named.text, self.repo, self.revision))
        if self.path is not None:
            files = partial(open_files, self.path, self.text_column, self.quoting)
            return self._on_own(files)
        if self.text is not None:
            documents = (self.text,) if isinstance(self.text, str) else tuple(self.text)
            return self._on_own(partial(open_given, documents))
        if (data := trainers_data if self.data is None else self.data) is None:
            raise UserError(
                f'Slice "{self.name}" is a split, but there is no DataModule. Pass data= one.'
            )
        return SplitStream(self.name, data=data, split=str(self.split))

    def _on_own(self, text: Text) -> Protocol:
        usual = SLICES[self.protocol] if self.protocol else Stream("", text, special_tokens=True)
        grouping = None if self.group_by is None else Grouping(self.group_by, self.text_column)
        return replace(usual, name=self.name, text=text, is_own=True, grouping=grouping)


SliceLike: TypeAlias = str | Slice | Mapping[str, Any]


def as_slice(given: SliceLike) -> Slice:
    if not isinstance(given, Mapping):
        return given if isinstance(given, Slice) else Slice(given)
    for key in given:
        check_choice("A slice's key", key, [field.name for field in fields(Slice)])
    if "name" not in given:
        raise UserError(f'A slice with the keys {", ".join(given)} has no "name". Add one.')
    return Slice(**given)


def relocated(text: Text, repo: str | os.PathLike[str] | None, revision: str | None) -> Text:
    """A standard text, read from another repository or revision."""
    assert isinstance(text, HubCorpus)
    return replace(text, repo=os.fspath(repo or text.repo), revision=revision)
