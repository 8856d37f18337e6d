"""Each split's counts, the lengths of its documents and its first rows."""

from collections.abc import Iterator

import numpy as np

from ..datamodule import LMDataModule
from ..reporting import counted, printable, progress_bar
from ..split_names import SPLITS
from ..tokens import TokenStore
from ..tokens.shard import TRAINED
from .inspect_rows import LEGEND, RowPrinter

_BAR_WIDTH = 40
_COUNTED_AT_ONCE = 2**24
# Bin i holds the lengths of i bits: 0, 1, 2-3, 4-7 and so on.
_BINS = 64
# Whoever asks for a plan should not wait while a larger corpus is measured.
_MOST_TOKENS_AFTER_A_PLAN = 10**9


def describe_splits(data: LMDataModule, printer: RowPrinter, rows: int) -> Iterator[str]:
    """The report's lines, with `rows` rows of each split and source."""
    for split in (split for split in SPLITS if split in data._feed.splits):
        dataset = data._feed.dataset(split, data._seed)
        yield from map(printable, f"{split}: {dataset.summary()}".split("\n"))
        for name, source in dataset.by_source.items():
            if name:
                yield printable(f"{split}, source {name}:")
            if data.stages and len(source.store) > _MOST_TOKENS_AFTER_A_PLAN:
                yield "  To measure the lengths of its documents, pass --data.stages=null."
            else:
                yield from _histogram(source.store)
            if source.is_chat and len(source.store):
                yield from _trained_share(source.store)
                yield from printer.conversation(source.store) if rows else ()
            if count := min(rows, len(source)):
                yield from printer.lines(source, np.arange(count))
        yield ""
    if rows:
        yield LEGEND


def _trained_share(store: TokenStore) -> Iterator[str]:
    if (trained := store.notes.get(TRAINED)) is None:
        starts = range(0, len(store), _COUNTED_AT_ONCE)
        masks = (store.gather_loss_mask([s], [min(starts.step, len(store) - s)]) for s in starts)
        trained = sum(int(mask.sum()) for mask in masks)
    yield f"  Trained: {trained:,} of {counted(len(store), 'token')} ({trained / len(store):.1%})"


def _histogram(store: TokenStore) -> Iterator[str]:
    if not store.has_documents:
        yield "  These files do not record where documents end, so there are no document lengths."
        return
    counts, last, longest = np.zeros(_BINS, np.int64), 0, 0
    with progress_bar("Measuring documents", len(store), "tokens") as bar:
        for ends in filter(len, store.document_ends()):
            lengths = np.diff(ends, prepend=last)
            counts += np.bincount(np.frexp(lengths)[1], minlength=_BINS)
            last, longest = int(ends[-1]), max(longest, int(lengths.max()))
            bar.update(last - bar.n)
    if not (total := int(counts.sum())):
        return
    yield (
        f"  Lengths of {counted(total, 'document')}, in tokens: mean {last / total:,.1f}, "
        f"longest {longest:,}"
    )
    used, most = np.flatnonzero(counts).tolist(), int(counts.max())
    labels = {
        bits: f"{2 ** (bits - 1):,}-{2**bits - 1:,}" if bits > 1 else str(bits)
        for bits in range(used[0], used[-1] + 1)
    }
    label_width, count_width = len(labels[used[-1]]), len(f"{most:,}")
    for bits, label in labels.items():
        count = int(counts[bits])
        marks = "#" * -(-count * _BAR_WIDTH // most)
        yield f"    {label:>{label_width}}  {count:>{count_width},}  {marks}".rstrip()
