"""Files, local or at URLs, as a corpus."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

from ..errors import UserError
from ..reporting import counted, printable
from ..sources.base import Source
from ..sources.files import FileSource, check_separator
from ..sources.formats import (
    ARCHIVES,
    PLAIN,
    holds_rows,
    is_packed_text,
    is_text_file,
    kind_of,
    zip_names,
)
from ..sources.paths import PathsLike, entries_of, find_each, location_of, names_within
from ..sources.text_file import TextFile, TextOptions, suffixes_of
from ..split_names import SPLITS, beside_its_word, splits_of
from ..storage import Location
from ..tokens.corpus import Corpus
from ..tokens.tokenized import TokenizedCorpus


@dataclass
class TextFiles(Corpus):
    path: PathsLike
    val_path: PathsLike | None
    test_path: PathsLike | None
    options: TextOptions
    quoting: bool | None
    # What the user calls `path`.
    argument: str = "path"

    @property
    def _text_column(self) -> str:
        return self.options.text_column

    def _sources(self, job: TokenizedCorpus) -> dict[str, Source]:
        left_out: set[Location] = set()

        def is_wanted(file: Location) -> bool:
            if not (is_data := is_text_file(file)):
                left_out.add(file)
            return is_data

        given = {"val": self.val_path, "test": self.test_path}
        held_out = {split: paths for split, paths in given.items() if paths is not None}
        self._files = files_by_split(job, self.path, held_out, self.argument, is_wanted)
        self._check_files(left_out.difference(*self._files.values()), job.say)
        named = {
            split: [*map(location_of, entries_of(held_out.get(split, self.path)))]
            for split in self._files
        }
        sources = {
            split: FileSource(paths, self.options, self.quoting, named[split])
            for split, paths in self._files.items()
        }
        files = [file for source in sources.values() for file in source.files]
        if not job.group:
            check_separator(files)
        train = sources["train"].files if "train" in sources else []
        self._is_plain = not all(map(holds_rows, train))
        self._is_several_texts = self._is_plain and job.settings.edition > 1 and _are_several(train)
        if job.group and self._is_plain:
            self._is_several_texts |= job.first.corpus._is_several_texts
        return {**sources}

    def _check_files(self, left_out: set[Location], say: Callable[[str], None]) -> None:
        """Nothing is left out, and nothing unlike the rest is read, without a word."""
        for file in left_out:
            if file.name == "dataset_dict.json" and self.val_path is self.test_path is None:
                raise UserError(
                    f"{file.parent} holds a saved DatasetDict, whose splits may have any names. "
                    "Use HuggingFaceDM, which keeps them."
                )
        if left_out:
            names = _first_names(sorted(left_out, key=lambda file: file.parts))
            say(
                f"leaves out {counted(len(left_out), 'file')} that may not be data: "
                f"{names}. To read one, name it in the list of paths."
            )
        for split, files in self._files.items():
            kinds: dict[str, list[Location]] = {}
            for file in files:
                kinds.setdefault(suffixes_of(file.name).format, []).append(file)
            if len(kinds) > 1:
                names = "; ".join(map(_first_names, sorted(kinds.values(), key=len)[:5]))
                say(f"{split}: reads files of {len(kinds)} kinds ({names}).")

    def _cuts_tokens(self, split_by: str | None) -> bool:
        return split_by == "position" if split_by else self._is_plain and not self._is_several_texts


def files_by_split(
    job: TokenizedCorpus,
    path: PathsLike,
    held_out: Mapping[str, PathsLike],
    argument: str,
    wanted: Callable[[Location], bool],
) -> dict[str, list[Location]]:
    """The files of each split. Those in `held_out` replace any that `path` has of their split."""
    find = partial(_all_by_split, job, path, held_out, argument, wanted)
    return find() if argument.startswith(("val_", "test_")) else job.own_files(find, lambda f: f)


def _all_by_split(
    job: TokenizedCorpus,
    path: PathsLike,
    held_out: Mapping[str, PathsLike],
    argument: str,
    wanted: Callable[[Location], bool],
) -> dict[str, list[Location]]:
    def find(paths: PathsLike, argument: str) -> dict[Location, str]:
        groups = find_each(
            paths, argument, wanted, is_packed_text, options=job.settings.storage_options
        )
        found: dict[Location, str] = {}
        for entry, files in zip(entries_of(paths), groups, strict=True):
            names = names_within(entry, files) if job.settings.edition > 1 else [""] * len(files)
            found |= zip(files, _splits_by_name(files, names), strict=True)
        return found

    given = {}
    for split, paths in held_out.items():
        found = find(paths, f"{split}_{argument}")
        given[split] = [file for file in found if found[file] == split] or [*found]
    found, splits = find(path, argument), {}
    taken = {file.resolve() for files in given.values() for file in files}
    for split in SPLITS:
        files = [file for file in found if found[file] == split]
        rest = [file for file in files if not taken or file.resolve() not in taken]
        if rest and split != "train":
            fate = "leaves out" if split in given else f"has as its {split} split"
            job.say(f"{fate} {_first_names(rest)}, by name.")
        # If nothing is left, evaluating on the training text is what was asked for.
        if files := given.get(split) or rest or files:
            splits[split] = files
    return splits


def _splits_by_name(files: list[Location], names: list[str]) -> list[str]:
    """Of the files of one folder or glob. If all are of one split, they are what was asked for."""
    splits = splits_of(names)
    if None in splits and any(splits):
        # The name of one document, such as "how to test.md" or "test_cli.py", may be only a title.
        pairs = zip(names, splits, strict=True)
        patterns = {(), *(beside_its_word(name) for name, s in pairs if s in (None, "train"))}
        for index in (index for index, split in enumerate(splits) if split):
            if suffixes_of((file := files[index]).name).format in PLAIN:
                is_meant = beside_its_word(names[index]) in patterns
            else:
                is_meant = is_text_file(file) or is_packed_text(file)
            splits[index] = splits[index] if is_meant else None
    are_several = len({*splits}) > 1
    return [split if split and are_several else "train" for split in splits]


def _are_several(files: list[TextFile]) -> bool:
    return len(files) > 1 or (kind_of(files[0]) in ARCHIVES and len(zip_names(files[0])) != 1)


def _first_names(files: list[Location]) -> str:
    names = printable(", ".join(file.name for file in files[:3]))
    return names if len(files) <= 3 else f"{names} and {len(files) - 3:,} more"
