"""Slices: the standard ones, a user's own text, and a DataModule's split."""

import math
import os
from collections.abc import Collection, Mapping, Set
from dataclasses import KW_ONLY, dataclass, field, fields, replace
from functools import partial
from itertools import islice, pairwise, takewhile
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from ..errors import UserError, check_choice
from ..loading.mixture import mixture_of
from ..loading.ranks import tell
from ..loading.source_rows import SourceRows
from ..model.vocabulary import other_meaning
from ..sources.paths import PathsLike
from ..tokenization import Tokenizer
from ..tokens import TokenStore
from ..tokens.corpus import HubCorpus
from .protocols import (
    C4_VALIDATION,
    PAGES,
    Cut,
    DrawnFromRows,
    GptqStream,
    Harness,
    LlamaCpp,
    Prepared,
    Protocol,
    Request,
    Stream,
    document_bounds,
    too_short,
)
from .texts import WIKITEXT_TEST, Documents, Grouping, Origin, Piece, Text, open_files, open_given
from .windows import Windows

_C4 = HubCorpus("NeelNanda/c4-10k")
_PG19 = HubCorpus("emozilla/pg19", splits={"val": "validation"})

SLICES: dict[str, Protocol] = {
    protocol.name: protocol
    for protocol in (
        Stream("wikitext", WIKITEXT_TEST, "\n\n"),
        Stream("c4", _C4, " ", special_tokens=True, rows=5000, windows=100),
        Stream("pg19", _PG19, " ", special_tokens=True, rows=5, windows=100),
        GptqStream("gptq-wikitext2", WIKITEXT_TEST, "\n\n"),
        DrawnFromRows("gptq-c4", C4_VALIDATION, windows=256),
        GptqStream("gptq-c4-new", C4_VALIDATION, " ", rows=1100, windows=256),
        Harness("harness-wikitext", PAGES),
        LlamaCpp("llamacpp-wikitext", WIKITEXT_TEST),
    )
}
DEFAULT_SLICES = ("wikitext", "c4", "pg19")


@dataclass(frozen=True)
class Slice:
    """Your own text to score, or a named slice that is read from elsewhere.

    Give one of `text`, `path` and `split`, or none for a named slice. Documents are joined by a
    blank line and tokenized as one string, with the tokenizer's default special tokens. A split
    keeps its DataModule's tokens and targets, and a mixture's adds a result `<name>/<source>` for
    each source. A mapping with these keys serves as well.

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

    def _names(self, trainers_data: object = None) -> list[str]:
        """Of the results that it may give."""
        mixture = mixture_of(trainers_data if self.data is None else self.data)
        sources = mixture.sources if mixture and self.split else ()
        return [self.name, *(f"{self.name}/{source}" for source in sources if source)]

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


@dataclass(frozen=True)
class SplitStream(Stream):
    """The split's own tokens, document markers included, whatever its chunking.

    Under a loss mask, each conversation or record is a window, scored on its targets. A mixture's
    sources are cut apart, and those of weight 0 are no part of the whole.
    """

    # The tokens are ready made, so there are no rows to read.
    text: Text = field(default=partial(open_given, ()), init=False)
    data: Any = None
    split: str = "val"

    def prepare(self, tokenizer: Tokenizer, cache: Path) -> Prepared:
        kind, (sources, apart) = type(self.data).__name__, self._sources()
        # Token files may have none.
        own = getattr(mixture_of(self.data), "known_tokenizer", None) or tokenizer
        if own.vocab_size > tokenizer.vocab_size or other_meaning(own, tokenizer):
            added = " with special_tokens=" if own.added else ""
            raise UserError(
                f'Slice "{self.name}": {kind} uses the tokenizer {own.name}{added}, not '
                f"{tokenizer.name}. Give both the model's tokenizer, as it was trained"
                + (f": one on which add_tokens({list(own.added)}) was called." if added else ".")
            )
        store = TokenStore.joined([rows.store for n, rows in sources.items() if n not in apart])
        return Prepared(store, Origin(f"{kind} {self.split}: {store.label}"))

    def cut(self, prepared: Prepared, tokenizer: Tokenizer, request: Request) -> Cut:
        (sources, apart), cuts = self._sources(), {}
        for name, rows in sources.items():
            share = 1 if name in apart else min(1, len(rows.store) / max(len(prepared.store), 1))
            most = request.max_windows and math.ceil(request.max_windows * share)
            own, asked = replace(prepared, store=rows.store), replace(request, max_windows=most)
            if rows.store.has_loss_mask:
                cuts[name] = self._on_targets(own, rows, asked)
            elif len(rows.store) >= (2 if request.stride else request.seq_len) or not name:
                cuts[name] = super().cut(own, tokenizer, asked)
            if name not in cuts or not len(cuts[name].windows):
                cuts.pop(name, None)
                tell(f'Slice "{self.name}" leaves out {name or "its split"}, which has no window.')
        if not cuts.keys() - apart:
            raise too_short(self.name, len(prepared.store), request.seq_len)
        return cuts[""] if "" in cuts else Cut.of_sources(cuts, apart)

    def _on_targets(self, prepared: Prepared, rows: SourceRows, request: Request) -> Cut:
        store, width = prepared.store, request.seq_len
        if rows.holds_records:  # An answer needs its question, whatever the window length.
            width = min(rows.layout.width, (request.context or rows.layout.width) + 1)
        bounds = document_bounds(store).tolist() if store.has_documents else [0, len(store)]
        spans = ((at, min(at + width, b)) for a, b in pairwise(bounds) for at in range(a, b, width))
        scored = (s for s in spans if store.gather_loss_mask([s[0]], [s[1] - s[0]])[1:].any())
        starts, stops = np.array([*islice(scored, request.max_windows)], np.int64).reshape(-1, 2).T
        size, seq_len = int(stops.max(initial=1)), min(width, request.context or width)
        tokens, mask = store.read(0, size), store.gather_loss_mask([0], [size])
        windows = Windows(tokens, starts, stops, np.ones_like(starts), seq_len, mask=mask)
        return Cut(windows, documents=self.placed(prepared, 0, size))

    def placed(self, prepared: Prepared, lead: int, count: int) -> Documents:
        shards = prepared.store.document_ends() if prepared.store.has_documents else ()
        ends = (int(end) for shard in shards for end in shard)
        bounds = pairwise([0, *takewhile(count.__gt__, ends), count])
        return Documents([Piece(lead + a, row, 0, 0, b - a) for row, (a, b) in enumerate(bounds)])

    def _sources(self) -> tuple[dict[str, SourceRows], frozenset[str]]:
        """Those that have tokens in the split, and the names of those of weight 0."""
        if (mixture := mixture_of(self.data)) is None:
            raise UserError(
                f'Slice "{self.name}": {type(self.data).__name__} is no LMDataModule, so its '
                f"{self.split} split cannot be read. Pass data= one that is, or use path=."
            )
        found, apart = mixture.dataset(self.split).by_source, mixture.evaluated_only
        sources = {name: rows for name, rows in found.items() if len(rows.store) or not name}
        if not sources.keys() - apart:
            raise UserError(
                f'Slice "{self.name}": no source with a weight has a {self.split} split. To '
                "score one of weight 0, pass it as data=."
            )
        return sources, apart
