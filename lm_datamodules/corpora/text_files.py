"""The user's own text files."""

from typing import Any

from ..datamodule import LMDataModule
from ..sources.paths import PathsLike
from ..sources.text_file import TextOptions
from ..tokens.corpus import Corpus
from .files import TextFiles


class TextFilesDM(LMDataModule):
    """Files of text, Markdown, JSONL, JSON, CSV, TSV, Parquet or Arrow, or archives of them.

    Args:
        path: A file, a folder, a glob or a list of them, local or at URLs. Files and subfolders
            in a folder or glob that are named for validation or test make up those splits.
        val_path: The same for validation. Without it, `split` holds some text out.
        test_path: The same for testing.
        text_column: The field or column that holds a document's text.
        separator: What stands between documents in plain text. By default, a file is one document.
        encoding: Of the files, as Python names it.
        quoting: False if quotes in CSV and TSV files are ordinary text, True if they enclose
            fields. By default they enclose fields, and a file that leaves doubt is refused.
        options: The keywords of `LMDataModule`.
    """

    def __init__(
        self,
        path: PathsLike,
        *,
        val_path: PathsLike | None = None,
        test_path: PathsLike | None = None,
        text_column: str = "text",
        separator: str | None = None,
        encoding: str = "utf-8",
        quoting: bool | None = None,
        **options: Any,
    ) -> None:
        self.path, self.val_path, self.test_path = path, val_path, test_path
        self.text_column, self.separator, self.encoding = text_column, separator, encoding
        self.quoting = quoting
        super().__init__(**options)

    def make_corpus(self) -> Corpus:
        options = TextOptions(self.text_column, self.separator, self.encoding)
        return TextFiles(self.path, self.val_path, self.test_path, options, self.quoting)
