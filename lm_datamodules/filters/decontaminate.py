"""Dropping the documents that share a passage with a text that will be scored."""

from collections.abc import Iterator
from dataclasses import dataclass, fields
from functools import partial
from typing import Any

import numpy as np

from ..errors import UserError
from ..evaluation.letters import END
from ..evaluation.scan import Grams, blocks, in_tasks
from ..evaluation.slices import Slice
from ..evaluation.sought import WORDS, Passages, Sought, TaskText, slices_in, texts_of
from ..loading.filtering import Documents, Filter
from ..loading.ranks import tell
from ..tokens.filtered import FilteredStore
from ..tokens.store import Ints, TokenStore


@dataclass(frozen=True)
class Decontaminate(Filter):
    """Drops the documents that share 13 words with a text, in any case, spacing or punctuation.

    A shorter document of the text counts if it is there whole, and has six words or more.
    Boilerplate does not count: that is a passage in over 100 documents and over one in 10,000, or
    in over 10 and over half.

    Args:
        texts: A slice's or a task's name, a `Slice`, "val", "test" or a file, or a list of them.
    """

    texts: Any

    def __post_init__(self) -> None:
        object.__setattr__(self, "texts", tuple(map(_plain, slices_in(self.texts))))

    def key(self, documents: Documents) -> object:
        texts = [text.store.fingerprint for text in self._texts(documents).values()]
        return [WORDS, texts, documents.tokenizer and documents.tokenizer.digest]

    def drops(self, documents: Documents) -> tuple[Ints, Ints]:
        sought = Passages(self._texts(documents), documents.tokenizer, WORDS)
        if not len(sought.starts):
            raise UserError(
                f"Decontaminate has nothing to seek: no document of {', '.join(sought.texts)} has "
                f"{WORDS // 2} words. Check the text, and its column."
            )
        counts, numbers, matches = _search(sought.grams(), documents)
        total = sum(int(documents.kept(source).sum()) for source in documents.stores)
        is_common = counts > min(max(100, total // 10_000), max(10, total // 2))
        if not is_common.any():
            return numbers, matches
        tell(
            f"Decontaminate takes text in up to {counts.max():,} documents for boilerplate, "
            "and keeps them. If those are copies, put Deduplicate() first."
        )
        # The end of a licence and the next few letters are rare together, but are no passage.
        own = np.append(0, (~sought.covered(is_common)).cumsum())
        chosen = own[sought.starts + sought.lengths] - own[sought.starts] >= sought.shortest
        if not chosen.any():
            return numbers[:0], matches[:0]
        return _search(sought.grams(chosen), documents)[1:]

    def explain(self, documents: Documents, matches: Ints) -> Iterator[str]:
        sought = Passages(self._texts(documents), documents.tokenizer, WORDS)
        texts, lengths = (
            [*sought.texts.items()],
            sought.lengths[sought.starts.searchsorted(matches)],
        )
        for span in map(sought.spelled.span, matches, matches + lengths):
            at = sought.bases.searchsorted(span.start, "right") - 1
            name, text = texts[at]
            place = text.store.place_at(span.start - int(sought.bases[at]))
            yield f"{name} ({place}): {sought.quote(span).strip()}"

    def _texts(self, documents: Documents) -> dict[str, Sought]:
        return texts_of(self.texts, documents.held_out, documents.tokenizer, documents.cache)


def _plain(one: Slice | TaskText) -> dict[str, Any]:
    """As a mapping, which a checkpoint can hold."""
    return {f.name: value for f in fields(one) if (value := getattr(one, f.name)) is not f.default}


def _search(grams: Grams, documents: Documents) -> tuple[Ints, Ints, Ints]:
    """How many documents hold each passage; those that hold any; and the first that each holds."""
    counts, found = np.zeros(len(grams), np.int64), [np.empty((2, 0), np.int64)]
    for source in documents.stores:
        store, bounds = documents.remaining(source), documents.bounds(source)
        task = partial(_documents_in, grams, store)
        for held, more, (at, first) in in_tasks(task, range(len(store)), documents.executor):
            counts[held] += more
            own = store.original(at) if isinstance(store, FilteredStore) else at
            numbers = bounds.searchsorted(own, "right") - 1 + documents.numbers[source].start
            found.append(np.stack([numbers, grams.starts[first]]))
    numbers, matches = np.concatenate(found, axis=1)
    return counts[grams.numbers], numbers, matches


def _documents_in(grams: Grams, store: TokenStore, span: range) -> tuple[Ints, Ints, Ints]:
    """Of the documents that start in `span`: the passages held, by how many, and first hits."""
    start, stop = (at and store.document_at(at - 1)[1] for at in (span.start, span.stop))
    counts, latest = np.zeros(len(grams), np.int64), np.full(len(grams), -1)
    found, ended = [np.empty((3, 0), np.int64)], 0
    for base, block, own in blocks(grams.alphabet, store, range(start, stop), grams.sizes[-1]):
        places, numbers = grams.hits(block.letters, own)
        order, ends = np.lexsort((numbers, places)), np.flatnonzero(block.letters[:own] == END)
        places, numbers = places[order], numbers[order]
        holders, ended = ends.searchsorted(places) + ended, ended + len(ends)
        who, what = np.divmod(np.unique(holders * len(grams) + numbers), len(grams))
        np.add.at(counts, what[who > latest[what]], 1)
        np.maximum.at(latest, what, who)
        firsts = np.flatnonzero(np.diff(holders, prepend=-1))
        found.append(np.stack([holders, block.tokens_at(places) + base, numbers])[:, firsts])
    hits, held = np.concatenate(found, axis=1), np.flatnonzero(counts)
    return held, counts[held], hits[1:, np.diff(hits[0], prepend=-1) > 0]
