"""The results as a Markdown table with a caption."""

import platform
import re
from collections.abc import Iterable
from pathlib import Path
from statistics import median

from .contenders import NAMES, OURS, PEERS
from .corpus import COMPRESSED_FILES
from .job import ONE_FILE, Corpus, Job
from .plan import MB_PER_SECOND, Row, size_of
from .results import Results

_HEADER = ("Measure", "lm-datamodules", "Compared with", "Its figure", "Ratio")

_METHOD = """\
- Figures are medians, with the range and the number of runs. Each run is a new process, forked \
after the imports, with the tokenizer loaded before the clock starts. The ratio is ours to theirs.
- All preparing runs of the same text and tokenizer produced the same tokens. "Best of" counts the \
peers that ran in that row: in preparing, those that were fastest in the first row.
- A Unigram tokenizer's scores are rounded to multiples of 1/4096 for all, so that ties fall alike.
- The bare encoder is fastokens' `encode_batch_flat` on texts in memory, with no reading, EOS or \
writing. Its time includes building the encoder, as ours does. A SentencePiece pipeline is \
first rewritten into a form that it takes. Where it takes none, the yardstick is the \
tokenizer's own `encode_batch`, which is loaded before the clock starts.
- All loaders deliver three int64 tensors, and peers have their best worker count. The bare gather \
makes one int64 array. The 1,000 shards are token files, and `BestFit`'s rate counts its padding.
- A cold page cache is this kernel's: a disk or a hypervisor may have a cache of its own.
- Memory is the peak of anonymous pages above the imports and the tokenizer. The training step is \
a tiny model's, on the CPU."""


def table(rows: list[Row], results: Results) -> str:
    """A line for each row that has a figure."""
    lines = [_HEADER, ("---",) * len(_HEADER)]
    lines += [_line(row, results) for row in rows if row.ours in results.outcomes]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def caption(corpus: Corpus, cores: int, results: Results) -> str:
    """What was measured, on what, and how to read the table."""
    versions = ", ".join(f"{name} {number}" for name, number in sorted(results.versions.items()))
    warning = "**Not from one run: figures marked † are from an earlier one.** "
    return (
        f"{warning if results.reused else ''}{corpus.megabytes:.1f} MB of text in "
        f"{corpus.documents:,} distinct documents, on {cores} cores of {results.processor}.\n\n"
        f"{_METHOD}\n- Versions: {versions}."
    )


def figures(job: Job, row: Row, results: Results) -> list[float]:
    """A job's values, in the row's unit."""
    values = [outcome.value for outcome in results.outcomes[job]]
    return [job.corpus.megabytes / s for s in values] if row.unit == MB_PER_SECOND else values


def number(value: float) -> str:
    """About three significant digits."""
    return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}".rstrip(".")


def _line(row: Row, results: Results) -> tuple[str, ...]:
    ours = median(figures(row.ours, row, results))
    start = f"{row.label}, {row.unit}", _cell(row.ours, row, results)
    if row.against is None:
        return *start, "", "", ""
    medians = {j: median(figures(j, row, results)) for j in row.against if j in results.outcomes}
    if not medians:
        return *start, "not run", "", ""
    best = (max if row.is_rate else min)(medians, key=medians.__getitem__)
    ratio = ours / medians[best]
    cell = _cell(best, row, results)
    return *start, _rival(row.ours, best, medians), cell, f"{ratio:.2f}×"


def _rival(ours: Job, best: Job, tried: Iterable[Job]) -> str:
    if ours.variant == ONE_FILE:
        return f"the same in {COMPRESSED_FILES} files"
    if best.contender == OURS:
        return "the same with none" if best.corpus == ours.corpus else size_of(best.corpus)
    count = len({job.contender for job in tried})
    has_workers = best.measure == "load" and best.contender in PEERS
    details = best.variant, has_workers and f"{best.num_workers} workers"
    text = ", ".join(filter(None, [*details, count > 1 and f"best of {count}"]))
    return NAMES[best.contender] + (f" ({text})" if text else "")


def _cell(job: Job, row: Row, results: Results) -> str:
    values = figures(job, row, results)
    spread = f"{number(min(values))}–{number(max(values))}, {len(values)} runs"
    details = [spread if len(values) > 1 else "1 run", results.outcomes[job][-1].note]
    mark = "†" if job in results.reused else ""
    return f"{number(median(values))}{mark} ({'; '.join(filter(None, details))})"


def _processor() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return model[1] if model else platform.machine()
