"""The user's own text files."""

from dataclasses import KW_ONLY, dataclass

from ..datamodule import LMDataModule
from ..sources.base import Source
from ..sources.files import FileSource
from ..sources.formats import TextOptions, has_rows, is_text_file
from ..sources.paths import PathsLike, find_split_files


@dataclass(eq=False, repr=False)
class TextFilesDM(LMDataModule):
    """Local files of text.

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
        self._files = find_split_files(self.path, self.val_path, self.test_path, is_text_file)
        return {split: FileSource(paths, options) for split, paths in self._files.items()}

    def _default_split_by(self) -> str:
        return "document" if all(map(has_rows, self._files["train"])) else "position"
