"""Which repositories our readers can take file by file, judged from their `datasets` builder."""

from dataclasses import fields
from pathlib import Path
from typing import Any

from .formats import format_suffix

_SUFFIXES = {
    "Arrow": (".arrow",),
    "Csv": (".csv", ".tsv"),
    "Json": (".json", ".jsonl", ".ndjson"),
    "Parquet": (".parquet", ".pq"),
    "Text": (".txt",),
}
# These choose the files. Every other setting may change what a row is.
_ABOUT_FILES = ("name", "version", "description", "data_dir", "data_files")


def is_plain_files(builder: Any) -> bool:
    config = builder.config
    kind = type(config).__name__.removesuffix("Config")
    suffixes = {format_suffix(Path(url)) for urls in config.data_files.values() for url in urls}
    if not suffixes <= set(_SUFFIXES.get(kind, ())):
        return False
    usual = type(config)(**{"sep": "\t"} if suffixes == {".tsv"} else {})
    return all(
        getattr(config, field.name) == getattr(usual, field.name)
        for field in fields(config)
        if field.name not in _ABOUT_FILES
    )
