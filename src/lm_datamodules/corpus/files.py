"""Files, local or at URLs, as a corpus."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice

from ..errors import UserError
from ..reporting import counted, printable
from ..sources.base import Source
from ..sources.file_checks import check_separator, doubts_about
from ..sources.files import FileSource
from ..sources.formats import TextOptions, holds_rows, is_packed_text, is_text_file
from ..sources.formats.compression import suffixes_of
from ..sources.paths import PathsLike, find_split_files
from ..sources.remote import FilePath
from ..split_names import HELD_OUT_PATTERN
from .base import Corpus
from .tokenized import TokenizedCorpus

_HELD_OUT = re.compile(rf"(.*[\W_])?({HELD_OUT_PATTERN})[\W_]", re.IGNORECASE)


@dataclass
class TextFiles(Corpus):
    path: PathsLike
    val_path: PathsLike | None
    test_path: PathsLike | None
    options: TextOptions
    quoting: bool | None
    # What the user calls `path`.
    argument: str = "path"

    def _sources(self, job: TokenizedCorpus) -> dict[str, Source]:
        left_out: set[FilePath] = set()

        def is_wanted(file: FilePath) -> bool:
            if not (is_data := is_text_file(file)):
                left_out.add(file)
            return is_data

        self._files = find_split_files(
            self.path,
            self.val_path,
            self.test_path,
            is_wanted,
            is_packed_text,
            job.settings.storage_options,
            self.argument,
        )
        self._check_files(left_out.difference(*self._files.values()), job.say)
        sources = {
            split: FileSource(paths, self.options, self.quoting, job.cache)
            for split, paths in self._files.items()
        }
        files = [file for source in sources.values() for file in source.files]
        # This also refuses a binary file before any work is done.
        for doubt in islice(doubts_about(files, job.cache), 5):
            job.say(doubt)
        check_separator(files, job.cache)
        self._has_rows = all(map(holds_rows, sources["train"].files))
        return {**sources}

    def _check_files(self, left_out: set[FilePath], say: Callable[[str], None]) -> None:
        """Nothing is left out, and nothing unlike the rest is read, without a word."""
        for file in left_out:
            if file.name == "dataset_dict.json" and list(self._files) == ["train"]:
                raise UserError(
                    f"{file.parent} holds a saved DatasetDict, whose test rows would be trained "
                    "on. Use HuggingFaceDM, which keeps its splits."
                )
        if left_out:
            names = _first_names(sorted(left_out, key=lambda file: file.parts))
            say(
                f"leaves out {counted(len(left_out), 'file')} that may not be data: "
                f"{names}. To read one, name it in the list of paths."
            )
        if len(train := self._files["train"]) > 1 and (
            held_out := [file for file in train if _HELD_OUT.match(file.name)]
        ):
            say(
                f"trains on {_first_names(held_out)}, despite the name. To hold a file out, pass "
                "it as val_path= or test_path=."
            )
        for split, files in self._files.items():
            kinds: dict[str, list[FilePath]] = {}
            for file in files:
                kinds.setdefault(suffixes_of(file).format, []).append(file)
            if len(kinds) > 1:
                names = "; ".join(map(_first_names, sorted(kinds.values(), key=len)[:5]))
                say(
                    f"{split}: reads files of {len(kinds)} kinds ({names}). If some are not data, "
                    "pass a glob that matches only the rest."
                )

    def _cuts_tokens(self, split_by: str | None) -> bool:
        return split_by == "position" if split_by else not self._has_rows


def _first_names(files: list[FilePath]) -> str:
    names = printable(", ".join(file.name for file in files[:3]))
    return names if len(files) <= 3 else f"{names} and {len(files) - 3:,} more"
