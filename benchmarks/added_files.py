"""CPU time of a start after adding 1% more files: `python benchmarks/added_files.py TEXT_FILE`."""

import json
import os
import random
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from lm_datamodules import TextFilesDM


def write(path: Path, lines: list[str]) -> None:
    """Half a megabyte of documents."""
    draw = random.Random(path.name)
    with path.open("w") as file:
        while file.tell() < 500_000:
            file.write(json.dumps({"text": "\n".join(draw.choices(lines, k=100))}) + "\n")


def start(name: str, folder: Path, state: dict[str, Any]) -> dict[str, Any]:
    before = sum(os.times()[:4])
    data = TextFilesDM(folder / "text", tokenizer="openai-community/gpt2", cache_dir=folder / "c")
    data.load_state_dict(state)
    with ThreadPoolExecutor(1) as executor:  # in this process, so that all its time counts
        data.prepare_data(executor)
    data.setup("fit")
    next(data.iter_batches())
    print(f"{name}: {sum(os.times()[:4]) - before:.2f} s", flush=True)
    return data.state_dict()


if __name__ == "__main__":
    lines = Path(sys.argv[1]).read_text().splitlines()
    with tempfile.TemporaryDirectory() as name:
        (text := Path(name) / "text").mkdir()
        for number in range(100):
            write(text / f"{number}.jsonl", lines)
        state = start("first", Path(name), {})
        start("unchanged", Path(name), state)
        write(text / "100.jsonl", lines)
        start("one more file", Path(name), state)
