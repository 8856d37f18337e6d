"""Records from wherever users keep them: files, URLs, the Hub, a dataset or a list."""

import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from ..errors import UserError
from ..sources.base import Source
from ..sources.formats import is_packed_text, is_text_file
from ..sources.objects import ListSource
from ..sources.paths import is_paths
from ..sources.text_file import TextOptions
from ..storage import locate
from ..tokens.tokenized import TokenizedCorpus
from .datasets import HuggingFace, is_saved_dataset
from .files import TextFiles

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def record_sources(
    data: Any,
    argument: str,
    job: TokenizedCorpus,
    *,
    name: str | None = None,
    revision: str | None = None,
    encoding: str = "utf-8",
    quoting: bool | None = None,
) -> dict[str, Source]:
    """The splits that `data` has: just "train", unless it names others."""
    is_chosen = name is not None or revision is not None
    if _is_repository(data, is_chosen) or _is_dataset(data):
        return HuggingFace(data, name, "text", revision, argument)._sources(job)
    if is_chosen:
        raise UserError("name= and revision= choose from a repository. Leave them out here.")
    if is_paths(data):
        options = TextOptions("text", None, encoding)
        return TextFiles(data, None, None, options, quoting, argument)._sources(job)
    if not isinstance(data, Iterable) or isinstance(data, Mapping | bytes):
        raise UserError(
            f"{argument}= is of type {type(data).__name__}. Pass files, a Hub name, a dataset or "
            "a list of records."
        )
    return {"train": ListSource(data if isinstance(data, list) else list(data), argument)}


def split_record_sources(
    path: Any,
    held_out: Mapping[str, Any],
    job: TokenizedCorpus,
    *,
    name: str | None,
    revision: str | None,
    encoding: str,
    quoting: bool | None,
) -> dict[str, Source]:
    """`held_out` has "val_path" and "test_path" by split. They replace the splits of `path`."""
    others = {split: data for split, data in held_out.items() if data is not None}
    reading: dict[str, Any] = {"encoding": encoding, "quoting": quoting}
    if name is None and revision is None and _is_files(path):
        # Together, so that a file that is held out is not trained on.
        files = {split: others.pop(split) for split in [*others] if _is_files(others[split])}
        options = TextOptions("text", None, encoding)
        corpus = TextFiles(path, files.get("val"), files.get("test"), options, quoting)
        sources = corpus._sources(job)
    else:
        sources = record_sources(path, "path", job, name=name, revision=revision, **reading)
    for split, data in others.items():
        own = record_sources(data, f"{split}_path", job, **reading)
        if split not in own and len(own) > 1:
            raise UserError(
                f'{split}_path= has the splits {", ".join(own)}, and none is "{split}". Pass one '
                "of them as a dataset."
            )
        sources[split] = own.get(split) or next(iter(own.values()))
    return sources


def _is_files(data: Any) -> bool:
    return is_paths(data) and not _is_repository(data)


def _is_dataset(data: Any) -> bool:
    """Without importing `datasets`, which is slow."""
    members = [*data.values()] if isinstance(data, Mapping) else [data]
    return bool(members) and all(hasattr(member, "with_format") for member in members)


def _is_repository(data: Any, is_chosen: bool = False) -> bool:
    """A Hub name, a copy of a repository with its card, or what `save_to_disk` wrote."""
    if not isinstance(data, str | os.PathLike) or data == "":
        return False
    path = Path(os.path.expanduser(data))
    if os.path.isdir(path):
        return is_chosen or is_saved_dataset(path) or _has_card(path)
    if not (isinstance(data, str) and _HUB_NAME.fullmatch(data)):
        return False
    is_file_name = is_text_file(locate(path)) or is_packed_text(locate(path))
    return not (os.path.exists(path.parts[0]) or is_file_name) or (is_chosen and not path.exists())


def _has_card(folder: Path) -> bool:
    if not (card := folder / "README.md").is_file():
        return False
    with card.open("rb") as file:
        return file.read(3) == b"---"
