"""`lm-datamodules inspect`: what a run's data is, and what the model saw at a step."""

import json
import os
import sys
from argparse import ArgumentParser
from collections.abc import Iterable, Iterator
from itertools import chain

import numpy as np

from ..datamodule import LMDataModule
from ..errors import UserError, whole_number
from ..loading.batches import Request
from ..reporting import counted, printable, progress_bar
from ..tokens import TokenStore
from ..tokens.store import TRAINED
from .inspect_duplicates import describe_duplicates
from .inspect_rows import LEGEND, RowPrinter
from .inspect_steps import describe_plan, describe_step, describe_text
from .run_config import read_run

_DESCRIPTION = "Show a run's plan, its splits and some rows or, with --step, that step's batches."
_SAMPLE_ROWS = 3


def main(argv: list[str]) -> None:
    """Run the command."""
    run = read_run(argv, "inspect", _DESCRIPTION, _add_arguments)
    args, data = run.args, run.data
    if not isinstance(data, LMDataModule):
        raise UserError(
            f"{type(data).__name__} is not an LMDataModule or a MixtureDM, so its rows cannot be "
            "traced. Pass --data one that is."
        )
    for name in ("step", "rank", "rows"):
        if (value := getattr(args, name)) is not None:
            whole_number(f"--{name}", value, minimum=0)
    printer = RowPrinter(None if args.ids or not hasattr(data, "_tokenizer") else data)
    lines: Iterable[str]
    if args.dropped:
        mixture = data._mixture
        lines = map(json.dumps, mixture.filtering(mixture.stores("train"), None).dropped())
    elif args.duplicates:
        if (args.step, args.rank, args.find) != (None, None, None):
            raise UserError(
                "--duplicates is a report of its own. Leave --step, --rank and --find out."
            )
        lines = map(printable, describe_duplicates(data._mixture, args.rows))
    elif args.find is not None:
        if (args.step, args.rank) != (None, None):
            raise UserError("--find looks through all steps. Leave --step and --rank out.")
        lines = describe_text(run, data, args.find, args.rows)
    elif args.step is not None:
        lines = describe_step(run, data, printer, args.step, args.rank, args.rows)
    elif args.rank is None:
        lines = describe_splits(data, printer, _SAMPLE_ROWS if args.rows is None else args.rows)
        lines = chain(
            describe_plan(run, data) if data._options.stages or run.ckpt_path else (), lines
        )
    else:
        raise UserError("--rank picks one rank's share of a step. Pass --step too.")
    print_lines(lines)


def print_lines(lines: Iterable[str]) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    try:
        for line in lines:
            print(line.encode(encoding, "backslashreplace").decode(encoding), flush=True)
    except BrokenPipeError:
        # `head` has seen enough. Without this, Python would fail again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--step",
        type=int,
        help="An optimizer step. Steps count from 0, as trainer.global_step does. For a run that "
        "was restarted, pass its latest checkpoint as --ckpt_path.",
    )
    parser.add_argument("--rank", type=int, help="With --step, only this data-parallel rank.")
    parser.add_argument(
        "--rows",
        type=int,
        help=f"Rows to show of each split ({_SAMPLE_ROWS} by default) or micro-batch (all).",
    )
    parser.add_argument(
        "--find",
        metavar="TEXT",
        help="Show where training has this text (20 places, or --rows), and at which steps.",
    )
    parser.add_argument(
        "--dropped",
        action="store_true",
        help="Write each document that a filter drops, and what it matched, as JSON Lines.",
    )
    parser.add_argument(
        "--duplicates",
        action="store_true",
        help="Show the share of duplicate documents, and the largest clusters (10, or --rows).",
    )
    parser.add_argument("--ids", action="store_true", help="Show token ids in place of text.")


_BAR_WIDTH = 40
_COUNTED_AT_ONCE = 2**24
# Bin i holds the lengths of i bits: 0, 1, 2-3, 4-7 and so on.
_BINS = 64
# Whoever asks for a plan should not wait while a larger corpus is measured.
_MOST_TOKENS_AFTER_A_PLAN = 10**9


def describe_splits(data: LMDataModule, printer: RowPrinter, rows: int) -> Iterator[str]:
    """The report's lines, with `rows` rows of each split and source."""
    for split in data._mixture.splits:
        dataset = data._mixture.open(split)
        yield from map(printable, f"{split}: {dataset.summary()}".split("\n"))
        for name, source in dataset.by_source.items():
            if name:
                yield printable(f"{split}, source {name}:")
            if data._options.stages and len(source.store) > _MOST_TOKENS_AFTER_A_PLAN:
                yield "  To measure the lengths of its documents, pass --data.stages=null."
            else:
                yield from _histogram(source.store)
            if source.is_chat and len(source.store):
                yield from _trained_share(source.store)
                yield from printer.conversation(source.store) if rows else ()
            if count := min(rows, len(source)):
                yield from printer.lines(dataset.sources[name], Request(np.arange(count)))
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
