"""Measure lm-datamodules against its peers, on the same text, tokenizer and cores.

Prints a Markdown table, and saves it with a chart and every figure. The first run installs the
peers in a venv of their own. To use fewer cores, run it under taskset.
"""

import argparse
import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

from . import report
from .chart import chart
from .contenders import NAMES, PEERS
from .corpus import gather_documents
from .job import BenchmarkError, tokenizer_folder
from .peers import peer_python
from .plan import SECTIONS, Plan, Row, size_of
from .results import Results
from .runner import Runner

_TOKENIZERS = [
    "openai-community/gpt2",
    "google-t5/t5-small",
    "google-bert/bert-base-uncased",
    "FacebookAI/xlm-roberta-base",
]
_FORMATS = ["JSONL", "Parquet"]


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
    add("--tokenizers", nargs="+", default=_TOKENIZERS, help="Hub names or folders")
    add("--formats", nargs="+", choices=_FORMATS, default=_FORMATS, help="to prepare from")
    add("--measures", nargs="+", choices=SECTIONS, default=SECTIONS, help="what to measure")
    add("--peers", nargs="*", choices=list(PEERS), default=list(PEERS), help="which peers to run")
    add(
        "--repeats",
        type=_positive,
        default=3,
        help="runs of each case; preparing by a peer, or of ten times the text, has two fewer",
    )
    add(
        "--finalists",
        type=_positive,
        default=2,
        help="all peers prepare the first case, and this many of the fastest prepare the others",
    )
    add("--reuse", type=Path, metavar="JSON", help="earlier results, for peers not in --peers")
    add("--peer-python", help="an interpreter that has the peers, in place of their venv")
    add(
        "--work",
        type=Path,
        default=Path(tempfile.gettempdir()) / "lm-datamodules-benchmarks",
        help="holds the peers' venv, and each run's results.json, table.md and chart.svg",
    )
    return parser.parse_args()


def _save_tokenizer(name: str, scratch: Path) -> bool:
    """Returns whether fastokens takes it."""
    from transformers import AutoTokenizer

    from .contenders.bare_encoder import accepts

    tokenizer = AutoTokenizer.from_pretrained(name)
    tokenizer.eos_token = tokenizer.eos_token or tokenizer.sep_token
    if tokenizer.eos_token is None:
        raise BenchmarkError(f"{name} has no EOS token to end documents with. Choose another.")
    tokenizer.save_pretrained(folder := tokenizer_folder(scratch, name))
    # Peers that pickle a Unigram tokenizer move long scores by a bit, and so break ties otherwise.
    # These are short, and like SentencePiece's they add up with no rounding.
    file = Path(folder) / "tokenizer.json"
    spec = json.loads(
        file.read_text("utf-8"), parse_float=lambda text: round(float(text) * 2**12) / 2**12
    )
    file.write_text(json.dumps(spec), "utf-8")
    return accepts(tokenizer)


def _pythons(arguments: argparse.Namespace) -> dict[str, str]:
    pythons = dict.fromkeys(NAMES.keys() - PEERS.keys(), sys.executable)
    if arguments.peers:
        python = arguments.peer_python or peer_python(arguments.work.resolve() / "peers")
        # Workers run in another folder.
        pythons |= dict.fromkeys(arguments.peers, os.path.abspath(shutil.which(python) or python))
    return pythons


def _publish(rows: list[Row], plan: Plan, results: Results) -> None:
    folder = results.path.parent
    text = f"{report.table(rows, results)}\n\n{report.caption(plan.corpus, plan.cores, results)}\n"
    footer = f"Medians on {size_of(plan.corpus)} and {plan.cores} cores. Pale bars are yardsticks."
    footer += " Not from one run." if results.reused else ""
    (folder / "table.md").write_text(text, encoding="utf-8")
    (folder / "chart.svg").write_text(chart(rows, results, footer), encoding="utf-8")
    print(text)


def _main() -> None:
    arguments = _arguments()
    documents = gather_documents(arguments.text, arguments.megabytes)
    arguments.work.mkdir(parents=True, exist_ok=True)
    pythons = _pythons(arguments)
    folder = Path(tempfile.mkdtemp(prefix="run-", dir=arguments.work.resolve()))
    print(f"Saving to {folder}", file=sys.stderr)
    results = Results(folder / "results.json", report._processor())
    with tempfile.TemporaryDirectory(dir=folder) as name:
        scratch, cores = Path(name), len(os.sched_getaffinity(0))
        tokenizers = {each: _save_tokenizer(each, scratch) for each in arguments.tokenizers}
        peers = list(PEERS) if arguments.reuse else arguments.peers
        plan = Plan(documents, scratch, tokenizers, peers, cores, arguments.formats)
        if arguments.reuse:
            results.reuse(arguments.reuse, plan.corpus, cores, arguments.peers)
        sections = [section for section in SECTIONS if section in arguments.measures]
        rows = [row for section in sections for row in getattr(plan, section)()]
        try:
            Runner(rows, results, scratch, pythons, arguments.repeats, arguments.finalists).run()
        except KeyboardInterrupt:
            print("Interrupted. These figures have fewer runs than planned.", file=sys.stderr)
        _publish(rows, plan, results)


if __name__ == "__main__":
    try:
        _main()
    except (BenchmarkError, OSError) as error:
        sys.exit(str(error))
