"""Tiny Shakespeare."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from torch.hub import download_url_to_file

from ..cache import build_lock
from ..datamodule import LMDataModule
from ..errors import UserError, first_line
from ..loading.chunking import Packed, Sliding
from ..sources.base import Source
from ..sources.files import FileSource
from ..sources.formats import is_text_file
from ..sources.paths import PathsLike, find_files
from ..sources.text_file import TextOptions
from ..tokens.corpus import Corpus
from ..tokens.tokenized import TokenizedCorpus

URL = "https://raw.githubusercontent.com/{repo}/{revision}/data/tinyshakespeare/input.txt"
SHA256 = "86c4e6aa9db7c042ec79f339dcb96d42b0075e16b8fc2e86bf0ca57e2dc565ed"
SIZE = 1_115_394


class ShakespeareDM(LMDataModule):
    """The megabyte of Shakespeare from Karpathy's char-rnn, a character at a time.

    By default it trains on `Sliding(1)` and evaluates on `Packed()`, split 90/10 by position.
    Rows are 256 tokens in the "xy" format, and with no pretrained model the tokenizer is "char".

    Args:
        path: A local input.txt, in place of the download.
        repo: The GitHub repository to download from.
        revision: Its branch, tag or commit.
        options: The keywords of `LMDataModule`.
    """

    _usual_tokenizer = "char"

    _defaults: ClassVar = {
        "seq_len": 256,
        "batch_format": "xy",
        "add_bos": False,
        "add_eos": False,
        "chunking": Sliding(),
        "eval_chunking": Packed(),
    }

    def __init__(
        self,
        path: PathsLike | None = None,
        *,
        repo: str = "karpathy/char-rnn",
        revision: str = "master",
        **options: Any,
    ) -> None:
        self.path, self.repo, self.revision = path, repo, revision
        super().__init__(**options)

    def make_corpus(self) -> Corpus:
        return _Shakespeare(self.path, URL.format(repo=self.repo, revision=self.revision))


@dataclass
class _Shakespeare(Corpus):
    path: PathsLike | None
    url: str

    def _sources(self, job: TokenizedCorpus) -> dict[str, Source]:
        paths = find_files(
            self.path or self._download(job.cache),
            "path",
            is_text_file,
            options=job.settings.storage_options,
        )
        return {"train": FileSource(paths, TextOptions())}

    def _cuts_tokens(self, split_by: str | None) -> bool:
        return split_by != "document"

    def _download(self, cache: Path) -> Path:
        path, url = cache / "downloads" / "tiny-shakespeare.txt", self.url
        if _is_whole(path):
            return path
        with build_lock(path):
            try:
                if not _is_whole(path):
                    download_url_to_file(url, str(path), SHA256, progress=False)
            except (OSError, RuntimeError) as error:
                raise UserError(
                    f"Could not get {url} ({first_line(error)}). Check the network. If it has "
                    "moved, pass repo= or revision=. To read a local copy, pass path=."
                ) from error
        return path


def _is_whole(path: Path) -> bool:
    return path.exists() and path.stat().st_size == SIZE
