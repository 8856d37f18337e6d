"""Token files: an export, or those that another tool wrote."""

import os
from collections.abc import Mapping
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

from ..datamodule import LMDataModule
from ..errors import UserError
from ..loading.options import Options
from ..reporting import counted
from ..sources.paths import PathsLike, entries_of
from ..storage import Location
from ..tokenization import Tokenizer, TokenizerLike
from ..tokenization.base import CharTokenizer
from ..tokens import TokenStore
from ..tokens.corpus import Corpus
from ..tokens.export_format import MANIFEST, MIXTURE, OWN, ROW_OPTIONS, STARTED, Export, folder_at
from ..tokens.foreign import open_splits, share_of_each, store_of
from ..tokens.foreign_formats import SUFFIXES, TokenFile, parse_dtype
from ..tokens.splits import SplitRange
from ..tokens.tokenized import TokenizedCorpus


class TokenFilesDM(LMDataModule):
    """An export, or NumPy, nanoGPT, llm.c, Megatron, Dolma or datatrove files, read in place.

    An export brings its own splits, tokenizer, chunking, `seq_len` and `batch_format`.

    Args:
        path: An export's folder or URL. Or a file, a folder, a glob, a Megatron stem or a list of
            them, where those with "val" or "test" as a word of their name make up those splits.
        tokenizer: The one that wrote the files. With it, ids are checked as they are read, and
            `vocab_size`, `encode` and `decode` work.
        dtype: Of the ids, such as "uint16", for files that do not record it.
        val_path: The validation files. Without any, `split` holds out the end of each file.
        test_path: The test files.
        options: The keywords of `LMDataModule`.
    """

    _usual_tokenizer = None
    # The ids are served as they are, and split by position.
    _inapplicable: ClassVar = {
        **dict.fromkeys(("transform", "cache_key", "add_bos")),
        "add_eos": True,
        "split_by": "position",
    }
    # The path and credentials that were last looked at, and the export that is there.
    _place: tuple[Any, Any] = None, None
    _export: Export | None = None

    def __init__(
        self,
        path: PathsLike,
        tokenizer: TokenizerLike | None = None,
        dtype: str | Any | None = None,
        *,
        val_path: PathsLike | None = None,
        test_path: PathsLike | None = None,
        **options: Any,
    ) -> None:
        self.path, self.dtype, self.val_path = path, dtype, val_path
        self.test_path = test_path
        super().__init__(tokenizer=tokenizer, **options)

    def make_corpus(self) -> Corpus:
        if (export := self._export or export_at(*self._place, must_be_finished=True)) is None:
            return _TokenFiles(self.path, self.val_path, self.test_path, self.dtype)
        for name in ("val_path", "test_path", "dtype"):
            if getattr(self, name) is not None:
                raise UserError(
                    f"{export.folder} is an export, which has its own {name}=. Leave it out."
                )
        return ExportedCorpus(export)

    def _defaults_for(self, chosen: Mapping[str, Any]) -> Mapping[str, Any]:
        if self._export is None:
            return {}
        rows = self._export.manifest.rows
        return {name: rows.get(name) for name in ROW_OPTIONS} | {
            "tokenizer": self._export.tokenizer
        }

    def _resolve(self, given: Mapping[str, Any]) -> Options:
        # An export never changes, so one that was found is not read again.
        if (place := (self.path, given.get("storage_options"))) != self._place or not self._export:
            self._place, self._export = place, None
            try:
                self._export = export_at(*place, must_be_finished=False)
            except UserError as error:
                # A mixture may yet bring the credentials. If none does, `make_corpus` fails.
                if place[1] or not isinstance(error.__cause__, OSError):
                    raise
        is_char = given.get("tokenizer") == "char"
        return super()._resolve({**given, "tokenizer": None} if is_char and self._export else given)

    def _configure(self) -> None:
        super()._configure()
        options = self._options
        if self.dtype is not None:
            vars(self)["dtype"] = str(parse_dtype(self.dtype))
            self._save_argument("dtype", self.dtype)
        if options.split_seed and options.limit_by != "sample":
            raise UserError(
                "split_seed= does not apply to token files, split by position. Leave it out."
            )
        for name in ("bos_token", "eos_token", "pad_token", "special_tokens"):
            if options.tokenizer is None and getattr(options, name) is not None:
                raise UserError(f"{name}= needs a tokenizer to look it up in. Pass tokenizer=.")
        if options.tokenizer == "char":
            raise UserError(
                'tokenizer="char" takes its alphabet from text, and token files have none. Leave '
                "tokenizer= out."
            )


@dataclass
class _TokenFiles(Corpus):
    """Another tool's files."""

    path: PathsLike
    val_path: PathsLike | None
    test_path: PathsLike | None
    dtype: str | None

    def _sources(self, job: TokenizedCorpus) -> dict[str, list[TokenFile]]:
        dtype = None if self.dtype is None else parse_dtype(self.dtype)
        must_train = job.settings.split is not None or self.val_path is not None
        find = partial(
            open_splits,
            self.path,
            self.val_path,
            self.test_path,
            dtype,
            must_train=must_train,
            storage_options=job.settings.storage_options,
        )
        splits = job.own_files(find, lambda file: file.head.path)
        for split, files in splits.items():
            first = files[0].head.path
            job.say(f"{split} files: {counted(len(files), 'file')}, from {first}")
            for note in {file.note for file in files if file.note}:
                job.say(f"note: {note}")
            if job.settings.edition > 1 and job.settings.tokenizer is not None:
                _check_not_characters(first.with_name("meta.pkl"), job.tokenizer)
        self._are_several = len(splits.get("train", ())) > 1 and job.settings.edition > 1
        return splits

    def _tokens(
        self,
        job: TokenizedCorpus,
        split_range: SplitRange,
        limit: int | None,
        executor: Executor | None,
    ) -> TokenStore:
        vocab_size = None if job.settings.tokenizer is None else job.tokenizer.vocab_size
        store = store_of(job.sources[split_range.origin], vocab_size)
        return store if split_range.is_whole else share_of_each(store, split_range, vocab_size)

    def _cuts_tokens(self, split_by: str | None) -> bool:
        return split_by == "position" or not self._are_several

    def _eval_tokens(self, for_held_out: int | None) -> None:
        return None


def _check_not_characters(meta: Location, tokenizer: Tokenizer) -> None:
    if not isinstance(tokenizer, CharTokenizer) and meta.exists():
        raise UserError(
            f"{meta} is what nanoGPT writes beside ids that stand for characters, and not for the "
            f"tokens of {tokenizer.name}. Leave tokenizer= out or, if it did write these files, "
            "move meta.pkl elsewhere."
        )


def export_at(
    paths: PathsLike, options: Mapping[str, Any] | None, must_be_finished: bool
) -> Export | None:
    """The export that `paths` names, unless it is in another tool's layout."""
    entries = entries_of(paths)
    if len(entries) != 1 or not isinstance(entries[0], str | os.PathLike) or entries[0] == "":
        return None
    folder = folder_at(entries[0], options)
    folder = folder.parent if folder.name == MANIFEST else folder
    if folder.is_remote and ("*" in str(folder) or folder.name.endswith((*SUFFIXES, ".idx"))):
        return None
    try:
        export = Export.at(folder)
        is_unfinished = export is None and must_be_finished and (folder / STARTED).exists()
    except PermissionError:
        # Some servers say this of any name that they lack. Reading the files will tell.
        return None
    except OSError as error:
        raise UserError(f"{folder} cannot be read: {error}") from error
    if is_unfinished:
        raise UserError(f"The export {folder} is unfinished. Wait for it, or run it again.")
    if export and export.manifest.layout == MIXTURE:
        sources = (f'"{name}": TokenFilesDM("{folder / name}")' for name in export.manifest.sources)
        raise UserError(
            f"{folder} holds an export for each source of a mixture. Pass one of them, or "
            f"MixtureDM({{{', '.join(sources)}}}) with the weights."
        )
    return export if export and export.manifest.layout == OWN else None


@dataclass
class ExportedCorpus(Corpus):
    """An export, whose splits and tokenizer were settled when it was written."""

    export: Export

    _is_split = True

    @property
    def _is_chat(self) -> bool:
        return bool(self.export.manifest.rows.get("conversations"))

    def _sources(self, job: TokenizedCorpus) -> Mapping[str, Any]:
        return self.export.manifest.splits

    def _tokens(
        self,
        job: TokenizedCorpus,
        split_range: SplitRange,
        limit: int | None,
        executor: Executor | None,
    ) -> TokenStore:
        own, folder = self.export.manifest.tokenizer, self.export.folder
        if own and own.digest not in (job.tokenizer.digest, job.tokenizer.base_digest):
            raise UserError(
                f"{folder} was written with the tokenizer {own.name}, and {job.tokenizer.name} "
                "gives other ids. Leave tokenizer= out."
            )
        unchecked = own is None and job.settings.tokenizer is not None
        store = self.export.open(
            split_range.origin, job.tokenizer.vocab_size if unchecked else None
        )
        if limit is not None and limit < len(store) and store.has_loss_mask and store.has_documents:
            # Half a record may have no target.
            return store.view(0, store.document_at(limit)[0])
        return store

    def _cuts_tokens(self, split_by: str | None) -> bool:
        return True
