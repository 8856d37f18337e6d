"""Distinct conversations whose turns are runs of words from real text."""

import json
import random
from pathlib import Path

from ..corpus import _documents_in, _text_files
from ..job import BenchmarkError

_WORDS = {"user": (5, 25), "assistant": (10, 60)}


def read_words(paths: list[Path]) -> list[str]:
    """The words of all documents in `paths`."""
    files = [file for path in paths for file in _text_files(path)]
    words = [word for file in files for text in _documents_in(file) for word in text.split()]
    if len(words) < 10_000:
        raise BenchmarkError(f"--text has only {len(words)} words. Give at least 10,000.")
    return words


def write_conversations(words: list[str], path: Path, count: int, turns: int = 0) -> Path:
    """Each has `turns` turns, or else 2, 4 or 6. A shorter file is the start of a longer one."""
    draw, seen = random.Random(0), set()
    with path.open("w", encoding="utf-8") as file:
        while len(seen) < count:
            messages = []
            for role in list(_WORDS) * (turns // 2 or draw.randint(1, 3)):
                length = draw.randint(*_WORDS[role])
                start = draw.randrange(len(words) - length)
                messages.append({"role": role, "content": " ".join(words[start : start + length])})
            line = json.dumps({"messages": messages}, ensure_ascii=False)
            if hash(line) not in seen:
                seen.add(hash(line))
                print(line, file=file)
    return path
