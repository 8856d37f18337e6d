"""Measure lm-datamodules against its peers, on the same text, tokenizer and cores.

Prints a Markdown table and saves every figure as JSON. To use fewer cores, run it under taskset.
"""

import argparse
import json
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from . import report
from .contenders import OURS, PEERS
from .corpus import gather_documents, write_corpus
from .job import BenchmarkError, Job
from .measures import MEASURES, load_measure
from .runner import Series, run_all

_SMALL_CORPUS_DIVISOR = 10


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m benchmarks",
        description=__doc__,
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add = parser.add_argument
    add(
        "--text",
        nargs="+",
        type=Path,
        default=[],
        metavar="PATH",
        help="files or folders of .txt (a document a file), .jsonl, .json.gz or .parquet",
    )
    add(
        "--megabytes",
        type=_positive,
        default=50,
        help="of text; installed packages' .py files make up what --text lacks",
    )
    add("--tokenizers", nargs="+", default=["openai-community/gpt2"], help="Hub names or folders")
    add("--measures", nargs="+", choices=MEASURES, default=MEASURES, help="what to measure")
    add("--peers", nargs="*", choices=PEERS, default=PEERS, help="what to compare with")
    add("--repeats", type=_positive, default=3, help="runs of each case")
    add("--peer-python", default=sys.executable, help="the interpreter that has the peers")
    add(
        "--work",
        type=Path,
        default=Path(tempfile.gettempdir()) / "lm-datamodules-benchmarks",
        help="each run makes a folder here, and leaves only its results.json",
    )
    return parser.parse_args()


def _save_tokenizer(name: str, folder: Path) -> str:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(name)
    if tokenizer.eos_token is None:
        raise BenchmarkError(f"{name} has no EOS token to end documents with. Choose another.")
    tokenizer.save_pretrained(folder)
    return str(folder)


def _plan(arguments: argparse.Namespace, scratch: Path) -> Iterator[Series]:
    documents = gather_documents(arguments.text, arguments.megabytes)
    corpus = write_corpus(documents, scratch / "corpus")
    small = write_corpus(documents[::_SMALL_CORPUS_DIVISOR], scratch / "small")
    cores = len(os.sched_getaffinity(0))
    for index, name in enumerate(arguments.tokenizers):
        tokenizer = _save_tokenizer(name, scratch / f"tokenizer-{index}")
        for measure in arguments.measures:
            for contender in (OURS, *arguments.peers):
                output = str(scratch / f"{contender}-{index}")
                job = Job(measure, contender, corpus, tokenizer, output, cores)
                yield from (Series(case, name) for case in load_measure(measure).cases(job, small))


def _main() -> None:
    arguments = _arguments()
    arguments.work.mkdir(parents=True, exist_ok=True)
    folder = Path(tempfile.mkdtemp(prefix="run-", dir=arguments.work.resolve()))
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        plan = list(_plan(arguments, Path(scratch)))
        run_all(plan, arguments.repeats, arguments.peer_python)
    results = folder / "results.json"
    results.write_text(json.dumps(report.as_json(plan), indent=2))
    print(report.table(plan), report.caption(plan), sep="\n\n")
    print(f"Saved {results}", file=sys.stderr)


if __name__ == "__main__":
    try:
        _main()
    except (BenchmarkError, OSError) as error:
        sys.exit(str(error))
