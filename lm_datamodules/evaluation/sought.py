"""The texts that `overlap` and `Decontaminate` seek, and the passages that they are cut into."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from ..errors import UserError
from ..tokenization import Tokenizer
from ..tokens import Recipe, TokenStore, prepare_store
from ..tokens.store import Shard
from .letters import END, Alphabet
from .protocols import Request, document_bounds
from .scan import Grams
from .slices import SLICES, Slice, as_slice
from .tasks.harness import answered
from .tasks.names import INSTALL, has_harness, is_task, is_yaml
from .texts import open_text
from .windows import Ints

WORDS = 13
# The texts are held in memory, at about 100 bytes a letter.
_MOST_TOKENS = 50_000_000


class Sought(NamedTuple):
    store: TokenStore
    # Of a standard slice, the tokens that count.
    scored: NDArray[np.bool_] | None = None


@dataclass(frozen=True)
class TaskText:
    """The questions of a benchmark task, each with its right answer."""

    task: str


def slices_in(given: Any) -> list[Slice | TaskText]:
    """One text or a list of them: slices, tasks, "val", "test" or files."""
    is_one = isinstance(given, str | Mapping) or not isinstance(given, Iterable)
    if not (slices := [*map(_as_slice, [given] if is_one else given)]):
        raise UserError('There is nothing to seek. Pass a slice, a task, "val", "test" or a file.')
    return slices


def _as_slice(given: Any) -> Slice | TaskText:
    if isinstance(given, Mapping) and given.keys() == {"task"}:
        return TaskText(os.fspath(given["task"]))
    if isinstance(given, TaskText):
        return given
    if given in ("val", "test"):
        return Slice(given, split=given)
    # As with slices, a bare name is the task, even if a file has it. "./name" is the file.
    is_name = isinstance(given, str) and given not in SLICES and not set(given) & set("/*")
    if is_yaml(given) or (is_name and is_task(given)):
        return TaskText(os.fspath(given))
    is_path = isinstance(given, str) and (os.path.exists(given) or set(given) & set("./*"))
    if isinstance(given, os.PathLike) or (is_path and given not in SLICES):
        return Slice(f"./{given}" if str(given) in SLICES else str(given), path=given)
    try:
        return as_slice(given)
    except UserError as error:
        if not is_name:
            raise
        tasks = "It is no task of lm-eval either" if has_harness() else f"For a task: {INSTALL}"
        raise UserError(f"{error} {tasks}.") from None


def texts_of(
    given: Any,
    held_out: Callable[[str], Mapping[str, TokenStore]],
    tokenizer: Tokenizer | None,
    cache: Path,
    data: object = None,
    seq_len: int | None = None,
    max_windows: int | None = None,
) -> dict[str, Sought]:
    """Each text's tokens, by name. `held_out` gives the splits of `data`."""

    def read(one: Slice | TaskText) -> Iterator[tuple[str, Sought]]:
        if isinstance(one, TaskText):
            one = Slice(one.task, text=answered(one.task, cache))
        if one.split and one.data in (None, data):
            if not (stores := {s: t for s, t in held_out(one.split).items() if len(t)}):
                raise UserError(f'There is no "{one.split}" split to seek. Hold some text out.')
            for source, store in stores.items():
                yield f"{one.name}/{source}" if source else one.name, Sought(store)
        elif tokenizer is None:
            raise UserError(f'To seek "{one.name}", pass tokenizer= the one that wrote the tokens.')
        else:
            yield one.name, _encoded(one, tokenizer, cache, seq_len, max_windows)

    texts: dict[str, Sought] = {}
    for name, text in (pair for one in slices_in(given) for pair in read(one)):
        if texts.setdefault(name, text) is not text:
            raise UserError(f'Two slices are named "{name}". Give each its own name.')
    return texts


def _encoded(
    one: Slice, tokenizer: Tokenizer, cache: Path, seq_len: int | None, max_windows: int | None
) -> Sought:
    protocol = one._protocol()
    if one.split:
        return Sought(protocol.prepare(tokenizer, cache).store)
    if one.name not in SLICES:
        try:
            return Sought(
                prepare_store(Recipe(open_text(protocol.text, cache)[0], tokenizer), cache)
            )
        except UserError as error:
            if "text_column" not in str(error):
                raise
            how = f"Slice({one.name!r}, path={one.path!r}, text_column=...)"
            raise UserError(f"{error} It goes in {how}, or a mapping with those keys.") from None
    request = Request(seq_len or protocol.default_seq_len(None), max_windows)
    windows = protocol.cut(protocol.prepare(tokenizer, cache), tokenizer, request).windows
    scored = np.zeros(len(windows.tokens), bool)
    scored[windows.targets()[1]] = True
    shard = Shard(one.name, len(scored), partial(np.asarray, windows.tokens))
    checksum = xxhash.xxh3_128_hexdigest(windows.tokens.tobytes() + scored.tobytes())
    return Sought(TokenStore([shard], one.name, checksum), scored)


class Passages:
    """Every run of `n` words in some texts, and each shorter document that has half as many.

    The texts' `tokens` are end to end, each from its place in `bases`. A passage has `lengths`
    letters of `spelled`, from `starts`.
    """

    def __init__(self, texts: Mapping[str, Sought], tokenizer: Tokenizer | None, n: int) -> None:
        self.texts, self.n, self.alphabet = texts, n, Alphabet(tokenizer)
        self.bases = np.cumsum([0, *(len(text.store) for text in texts.values())])
        if self.bases[-1] > _MOST_TOKENS:
            raise UserError(
                f"{' with '.join(texts)} has {self.bases[-1]:,} tokens, and at most "
                f"{_MOST_TOKENS:,} can be sought at once. Pass a part of it, as a file."
            )
        self._decode: Callable[[list[int]], str] = tokenizer.decode if tokenizer else str
        parts = zip(*map(_read, texts.values(), self.bases), strict=True)
        self.tokens, is_sought, self.scored, ends = map(np.concatenate, parts)
        self.spelled = self.alphabet.spell(self.tokens, ends)
        stops = np.flatnonzero(self.spelled.letters == END)
        sizes = np.diff(stops, prepend=-1) - 1
        longest, self.shortest = (words * self.alphabet.word for words in (n, max(1, n // 2)))
        counts = (sizes - longest + 1).clip(1) * (is_sought[ends - 1] & (sizes >= self.shortest))
        firsts = np.repeat(stops - sizes - counts.cumsum() + counts, counts)
        self.starts = firsts + np.arange(len(firsts))
        self.lengths = np.repeat(sizes.clip(max=longest), counts)

    def grams(self, chosen: Any = slice(None)) -> Grams:
        return Grams(self.alphabet, self.spelled.letters, self.starts[chosen], self.lengths[chosen])

    def covered(self, chosen: NDArray[np.bool_]) -> NDArray[np.bool_]:
        """Whether each letter is in one of these passages."""
        starts, size = self.starts[chosen], len(self.spelled.letters)
        closed = np.bincount(starts + self.lengths[chosen], minlength=size)
        return np.asarray((np.bincount(starts, minlength=size) - closed).cumsum() > 0)

    def quote(self, span: range) -> str:
        """The text of these tokens, to the end of its last character."""
        texts = (self._decode(self.tokens[span.start : span.stop + k].tolist()) for k in range(4))
        return min(texts, key=lambda text: text.endswith("\ufffd"))


def _read(text: Sought, base: int) -> tuple[Ints, NDArray[np.bool_], NDArray[np.bool_], Ints]:
    """The ids, those to seek, those that count, and where passages must end."""
    store, count = text.store, len(text.store)
    # Of conversations only the answers are sought, since a shared template is no leak.
    is_masked = count and store.has_loss_mask
    is_sought = store.gather_loss_mask([0], [count]) if is_masked else np.ones(count, bool)
    bounds = document_bounds(store) if store.has_documents else [0, count]
    ends = np.union1d(bounds, np.flatnonzero(np.diff(is_sought)) + 1)[1:] + base
    return store.read(0, count), is_sought, is_sought if text.scored is None else text.scored, ends
