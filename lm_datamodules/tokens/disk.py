"""Saying how big a build will be, and refusing one that cannot fit."""

import shutil
from collections import Counter
from pathlib import Path

from ..errors import UserError
from ..reporting import format_bytes, log
from ..sources.base import Part
from .recipe import Recipe

_BIG = 2**30
# English takes about 4.3. Erring high keeps the check from refusing a build that would fit.
_BYTES_PER_TOKEN = 5


def announce_and_check_disk(recipe: Recipe, parts: list[Part], folder: Path) -> None:
    tokens = download = 0.0
    for part in parts:
        if recipe.limit is not None and tokens >= recipe.limit:
            break
        tokens += part.text_bytes * recipe.source.share / _BYTES_PER_TOKEN
        download += part.download_bytes
    tokens = min(tokens, recipe.limit or tokens)
    stored = tokens * recipe.encoding.dtype.itemsize
    if stored + download < _BIG:
        return
    size = f"at least {format_bytes(stored)} of tokens"
    needs = [(folder, stored)]
    if download:
        from huggingface_hub.constants import HF_HUB_CACHE

        size += f" from {format_bytes(download)} of downloads"
        needs.append((Path(HF_HUB_CACHE), download))
    log.info("Preparing %s: %s. Pass max_train_tokens= for less.", recipe.source.label, size)
    per_disk: Counter[int] = Counter()
    for place, need in needs:
        existing = next(path for path in (place, *place.parents) if path.exists())
        per_disk[disk := existing.stat().st_dev] += int(need)
        if per_disk[disk] > (free := shutil.disk_usage(existing).free):
            raise UserError(
                f"{recipe.source.label} needs {size}, but the disk of {place} has only "
                f"{format_bytes(free)} free. Pass max_train_tokens=, or use a larger disk for "
                "cache_dir= (tokens) and HF_HOME (downloads)."
            )
