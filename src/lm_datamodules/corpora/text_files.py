"""The user's own text files."""

import re
from dataclasses import KW_ONLY
from pathlib import Path

from ..datamodule import LMDataModule
from ..datamodule.signature import generated_init
from ..errors import UserError
from ..reporting import counted, printable
from ..sources.base import Source
from ..sources.files import FileSource
from ..sources.formats import TextOptions, format_of, format_suffix, has_rows, is_text_file
from ..sources.paths import PathsLike, find_split_files

_HELD_OUT = re.compile(r"(.*[\W_])?(val|valid|validation|dev|test)[\W_]", re.IGNORECASE)


@generated_init()
class TextFilesDM(LMDataModule):
    """Local files of text, Markdown, JSONL, JSON, CSV, TSV, Parquet or Arrow, perhaps compressed.

    Args:
        path: A file, a folder, a glob or a list of them.
        val_path: The same for validation. Without it, `split` holds some text out.
        test_path: The same for testing.
        text_column: The field or column that holds a document's text.
        separator: What stands between documents in plain text. By default, a file is one document.
        encoding: Of the files, as Python names it.
    """

    path: PathsLike
    _: KW_ONLY
    val_path: PathsLike | None = None
    test_path: PathsLike | None = None
    text_column: str = "text"
    separator: str | None = None
    encoding: str = "utf-8"

    def _find_sources(self) -> dict[str, Source]:
        options = TextOptions(self.text_column, self.separator, self.encoding)
        left_out: set[Path] = set()

        def is_wanted(file: Path) -> bool:
            if not (is_data := is_text_file(file)):
                left_out.add(file)
            return is_data

        self._files = find_split_files(self.path, self.val_path, self.test_path, is_wanted)
        self._check_files(left_out.difference(*self._files.values()))
        return {split: FileSource(paths, options) for split, paths in self._files.items()}

    def _check_files(self, left_out: set[Path]) -> None:
        """Nothing is left out, and nothing unlike the rest is read, without a word."""
        for file in left_out:
            if file.name == "dataset_dict.json" and list(self._files) == ["train"]:
                raise UserError(
                    f"{file.parent} holds a saved DatasetDict, whose test rows would be trained "
                    "on. Use HuggingFaceDM, which keeps its splits."
                )
        if left_out:
            self._say_once(
                f"leaves out {counted(len(left_out), 'file')} that may not be data: "
                f"{_first_names(sorted(left_out))}. To read one, name it in the list of paths."
            )
        if len(train := self._files["train"]) > 1 and (
            held_out := [file for file in train if _HELD_OUT.match(file.name)]
        ):
            self._say_once(
                f"trains on {_first_names(held_out)}, despite the name. To hold a file out, pass "
                "it as val_path= or test_path=."
            )
        for split, files in self._files.items():
            kinds: dict[str, list[Path]] = {}
            for file in files:
                format_of(file)  # refuses a binary file before any work is done
                kinds.setdefault(format_suffix(file), []).append(file)
            if len(kinds) > 1:
                names = "; ".join(map(_first_names, sorted(kinds.values(), key=len)[:5]))
                self._say_once(
                    f"{split}: reads files of {len(kinds)} kinds ({names}). If some are not data, "
                    "pass a glob that matches only the rest."
                )

    def _default_split_by(self) -> str:
        return "document" if all(map(has_rows, self._files["train"])) else "position"


def _first_names(files: list[Path]) -> str:
    names = printable(", ".join(file.name for file in files[:3]))
    return names if len(files) <= 3 else f"{names} and {len(files) - 3:,} more"
