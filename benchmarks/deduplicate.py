"""`Deduplicate` on stored tokens against datatrove's MinHash stages, on text with planted copies.

Each side runs in one process, and is timed in CPU seconds. datatrove needs an interpreter of its
own, which runs `datatrove_minhash.py`.
"""

import json
import logging
import random
import shutil
import subprocess
import tempfile
import time
import tracemalloc
from argparse import ArgumentParser
from pathlib import Path
from statistics import median

from lm_datamodules import Deduplicate, TextFilesDM

from .corpus import gather_documents

PEER = Path(__file__).with_name("datatrove_minhash.py")


def enlarged(documents: list[str], times: int) -> list[str]:
    """More text of the same kind: the documents again, with their words shuffled."""
    rng, words = random.Random(0), [text.split(" ") for text in documents]
    return documents + [" ".join(rng.sample(own, len(own))) for own in words * (times - 1)]


def with_copies(documents: list[str]) -> tuple[list[str], dict[tuple[int, int], float]]:
    """An edited copy of every third document follows them. Also each pair's true similarity."""
    rng, texts, similarity = random.Random(0), list(documents), {}
    for number, text in list(enumerate(documents))[::3]:
        words = text.split(" ")
        share = rng.choice([0.002, 0.005, 0.01, 0.1])
        for at in rng.sample(range(len(words)), max(1, round(share * len(words)))):
            words[at] = rng.choice(words)
        texts.append(" ".join(words))
        one, other = runs_of(text), runs_of(texts[-1])
        similarity[number, len(texts) - 1] = len(one & other) / len(one | other)
    return texts, similarity


def runs_of(text: str) -> set[tuple[str, ...]]:
    words = text.split()
    return {tuple(words[at : at + 5]) for at in range(max(1, len(words) - 4))}


def ours(folder: Path, repeats: int) -> tuple[float, set[int], str]:
    """From stored tokens to an open, filtered dataset."""

    def opened(*filters: Deduplicate) -> tuple[float, TextFilesDM]:
        options = {"tokenizer": "openai-community/gpt2", "split": (1, 0), "filters": filters}
        data = TextFilesDM(folder / "text", cache_dir=folder / "cache", **options)
        data._mixture.tokenizer  # noqa: B018 (loading it is not timed)
        start = time.process_time()
        data.setup("fit")
        return time.process_time() - start, data

    def afresh() -> tuple[float, TextFilesDM]:
        for name in ("plans", "signatures"):
            shutil.rmtree(folder / "cache" / name, ignore_errors=True)
        return opened(Deduplicate())

    tokenizing = opened()[0]
    seconds = [afresh()[0] for _ in range(repeats)]
    other = opened(Deduplicate(0.7))[0]
    tracemalloc.start()
    mixture = afresh()[1]._mixture
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    records = mixture.filtering(mixture.stores("train"), None).dropped()
    dropped = {int(record["place"].rpartition(":")[2]) - 1 for record in records}
    notes = (
        f"{min(seconds):.3f} to {max(seconds):.3f} s, another threshold {other:.3f} s, "
        f"tokenizing {tokenizing:.2f} s, {peak / 1e6:.0f} MB allocated at most"
    )
    return median(seconds), dropped, notes


def datatrove(folder: Path, python: str) -> tuple[float, set[int], str]:
    subprocess.run([python, "-I", PEER, folder], check=True, capture_output=True)
    result = json.loads((folder / "result.json").read_text())
    notes = ", ".join(f"{stage} {seconds:.2f} s" for stage, seconds in result["seconds"].items())
    return sum(result["seconds"].values()), set(result["dropped"]), notes


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, nargs="*", default=[], help="Then installed code.")
    parser.add_argument("--megabytes", type=float, default=4)
    parser.add_argument("--times", type=int, nargs="+", default=[1, 10], help="Sizes to run.")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--peer-python", help="With it, datatrove runs at the first size.")
    args = parser.parse_args()
    logging.getLogger("lm_datamodules").setLevel(logging.WARNING)
    documents = gather_documents(args.text, args.megabytes)
    for times in args.times:
        texts, similarity = with_copies(enlarged(documents, times))
        size = sum(len(text.encode()) for text in texts) / 1e6
        alike = [{*pair} for pair, value in similarity.items() if value >= 0.9]
        unlike = [{*pair} for pair, value in similarity.items() if value < 0.5]
        print(f"{size:.1f} MB in {len(texts):,} documents")
        with tempfile.TemporaryDirectory() as name:
            (text := Path(name, "text")).mkdir()
            (text / "a.jsonl").write_text("".join(json.dumps({"text": t}) + "\n" for t in texts))
            results = {"lm-datamodules": ours(Path(name), args.repeats)}
            if args.peer_python and times == args.times[0]:
                results["datatrove"] = datatrove(Path(name), args.peer_python)
        for contender, (seconds, dropped, notes) in results.items():
            found, wrong = (
                sum(bool(pair & dropped) for pair in pairs) for pairs in (alike, unlike)
            )
            print(
                f"  {contender}: {seconds:.3f} CPU s, {size / seconds:.2f} MB/s ({notes}). Found "
                f"{found} of {len(alike)} pairs at 0.9 or more, "
                f"{wrong} of {len(unlike)} below 0.5, and dropped {len(dropped)}."
            )


if __name__ == "__main__":
    main()
