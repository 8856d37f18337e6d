"""The characters of a corpus, for the "char" tokenizer."""

from collections.abc import Iterable
from pathlib import Path

from ..cache import build_lock, digest_of, read_json, write_json
from .base import LongText, Source


def alphabet_of(sources: list[Source], cache: Path) -> str:
    """Every character in `sources`, sorted. It is cached, so that a warm start reads no text."""
    identities = [source.identity() for source in sources]
    if None in identities:
        return _scan(sources)
    path = cache / "alphabets" / f"{digest_of(identities)}.json"
    if (known := read_json(path)) is None:
        with build_lock(path):
            known = {"format": 1, "characters": _scan(sources)}
            write_json(path, known)
    return str(known["characters"])


def _scan(sources: Iterable[Source]) -> str:
    seen: set[str] = set()
    for part in (part for source in sources for part in source.parts()):
        for block in part.read():
            for text in block.chunks() if isinstance(block, LongText) else block:
                seen.update(text or "")
    return "".join(sorted(seen))
