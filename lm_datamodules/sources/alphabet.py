"""The characters of a corpus, for the "char" tokenizer."""

from collections.abc import Iterable
from pathlib import Path

from ..cache import build_lock, read_json, write_json
from .base import LongText, Source
from .contents import Contents


def alphabet_of(sources: list[Source], cache: Path) -> str:
    """Every character in `sources`, sorted. It is cached, so that a warm start reads no text."""
    identities = [source.identity() for source in sources]
    if None in identities:
        return _scan(sources)
    contents, folder = Contents(identities, cache), cache / "alphabets"
    if (known := read_json(path := folder / f"{contents.key}.json")) is None:
        if key := contents.find(lambda key: read_json(folder / f"{key}.json") is not None):
            return str(read_json(folder / f"{key}.json")["characters"])
        with build_lock(path):
            known = {"format": 1, "characters": _scan(sources)}
            write_json(path, known)
    contents.note()
    return str(known["characters"])


def _scan(sources: Iterable[Source]) -> str:
    seen: set[str] = set()
    for part in (part for source in sources for part in source.parts()):
        for block in part.read():
            for text in block.chunks() if isinstance(block, LongText) else block:
                seen.update(text or "")
    return "".join(sorted(seen))
