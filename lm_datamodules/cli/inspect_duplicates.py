"""`lm-datamodules inspect --duplicates`: what repeats in the training documents."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ..errors import UserError
from ..filters.deduplicate import Deduplicate, find_duplicates
from ..filters.signatures import run_length
from ..loading.filtering import Documents, Flags
from ..loading.mixture import Mixture
from ..reporting import counted

_CLUSTERS, _PLACES = 10, 4


def describe_duplicates(mixture: Mixture, clusters: int | None) -> Iterator[str]:
    """The report's lines. It is of the documents before any filter."""
    stores = {n: s for n, s in mixture.stores("train").items() if n not in mixture.evaluated_only}
    for store in (store for store in stores.values() if not store.has_documents):
        raise UserError(
            f"--duplicates needs to know where documents end, and {store.label} does not record "
            "that. Use token files with a document index."
        )
    train, n = mixture.documents(stores, None), run_length(stores.values())
    firsts, matches = find_duplicates(train, n, threshold := Deduplicate().threshold)
    is_exact, is_copy = (found != np.arange(len(found)) for found in (firsts, matches))
    yield f"Duplicates before any filter. Near is {threshold} or more alike, in runs of {n} tokens."
    for source, own in train.numbers.items():
        part = slice(own.start, own.stop)
        exact, copy, kept = is_exact[part], is_copy[part], matches[part]
        yield f"train{source and ', source '}{source}: {_shares(train, source, exact, copy)}"
        for other, theirs in train.numbers.items() if len(stores) > 1 else ():
            if (of := copy & (theirs.start <= kept) & (kept < theirs.stop)).any():
                yield f"  of {other}: {_shares(train, source, exact & of, of)}"

    held_out = mixture.stores("val") if "val" in mixture.splits else {}
    val = {
        f"val{s and ', source '}{s}": v for s, v in held_out.items() if v.has_documents and len(v)
    }
    if val:
        both = replace(train, stores=stores | val)
        found = find_duplicates(both, n, threshold)
        for name, own in ((name, both.numbers[name]) for name in val):
            exact, copy = (numbers[own.start : own.stop] < len(matches) for numbers in found)
            yield f"{name}, in training: {_shares(both, name, exact, copy)}"

    sizes = np.bincount(matches)
    largest = np.argsort(-sizes, kind="stable")[: _CLUSTERS if clusters is None else clusters]
    for rank, first in enumerate(largest[sizes[largest] > 1]):
        members = np.flatnonzero(matches == first)[:_PLACES].tolist()
        places = ", ".join([*map(train.place, members), *["..."] * int(sizes[first] > _PLACES)])
        yield from () if rank else ["The largest clusters, each from the document that is kept:"]
        yield f"  {sizes[first]:,} documents: {places}"


def _shares(documents: Documents, source: str, is_exact: Flags, is_copy: Flags) -> str:
    lengths, near = np.diff(documents.bounds(source)), is_copy & ~is_exact
    total = max(1, len(lengths))
    return (
        f"{is_exact.sum():,} exact ({is_exact.sum() / total:.1%}) and {near.sum():,} near "
        f"({near.sum() / total:.1%}) of {counted(len(lengths), 'document')}, with "
        f"{lengths[is_copy].sum() / max(1, lengths.sum()):.1%} of the tokens"
    )
