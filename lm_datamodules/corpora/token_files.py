"""Token files: an export, or those that another tool wrote."""

from concurrent.futures import Executor
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

from ..datamodule import LMDataModule
from ..datamodule.hparams import revive
from ..datamodule.options import Options
from ..datamodule.signature import generated_init
from ..errors import UserError
from ..loading.chunking import Chunking
from ..reporting import counted
from ..sources.paths import PathsLike
from ..storage import Location
from ..tokenization import Tokenizer, TokenizerLike
from ..tokenization.characters import CharTokenizer
from ..tokens import TokenStore
from ..tokens.corpus import Corpus
from ..tokens.export.manifest import Export
from ..tokens.foreign import TokenFile, open_splits, parse_dtype, store_of
from ..tokens.shares import share_of_each
from ..tokens.splits import Portion
from ..tokens.tokenized import TokenizedCorpus
from .exported import ExportedCorpus, export_at

# Options that work on text, and the values that leave finished tokens as they are.
_TEXT_OPTIONS = {
    "add_bos": (None,),
    "add_eos": (True,),
    "split_by": (None, "position"),
    "split_seed": (0,),
}


@generated_init(without=("transform", "cache_key"))
class TokenFilesDM(LMDataModule):
    """An export, or NumPy, nanoGPT, llm.c, Megatron, Dolma or datatrove files, read in place.

    An export brings its own splits, tokenizer and chunking.

    Args:
        path: An export's folder or URL. Or a file, a folder, a glob, a Megatron stem or a list of
            them, where those with "val" or "test" as a word of their name make up those splits.
        tokenizer: The one that wrote the files. With it, ids are checked as they are read, and
            `vocab_size`, `encode` and `decode` work.
        dtype: Of the ids, such as "uint16", for files that do not record it.
        val_path: The validation files. Without any, `split` holds out the end of each file.
        test_path: The test files.
        seq_len: Tokens in a row. By default an export's own, or else 1024.
        batch_format: "hf" or "xy". By default an export's own, or else "hf".
    """

    path: PathsLike  # type: ignore[misc]
    tokenizer: TokenizerLike | None = None
    dtype: str | Any | None = None
    _: KW_ONLY
    val_path: PathsLike | None = None
    test_path: PathsLike | None = None
    seq_len: int | None = None  # type: ignore[assignment]
    batch_format: Literal["hf", "xy"] | None = None  # type: ignore[assignment]

    _usual_tokenizer = None
    _unlisted = tuple(_TEXT_OPTIONS)
    _looked_at: tuple[object, Export | None] = None, None

    def make_corpus(self) -> Corpus:
        if (export := self._export(looks_again=True)) is None:
            return _TokenFiles(self.path, self.val_path, self.test_path, self.dtype)
        for name in ("val_path", "test_path", "dtype"):
            if getattr(self, name) is not None:
                raise UserError(
                    f"{export.folder} is an export, which has its own {name}=. Leave it out."
                )
        return ExportedCorpus(export)

    def _export(self, looks_again: bool = False) -> Export | None:
        """An export never changes, so one that was found is not read again."""
        options = self.storage_options or vars(self).get("_mixtures_storage_options")
        place, (known, export) = (self.path, options), self._looked_at
        if known != place or (looks_again and export is None):
            try:
                export = export_at(*place, must_be_finished=looks_again)
            except UserError as error:
                # A mixture may yet bring the credentials. If none does, the next look fails.
                if looks_again or options or not isinstance(error.__cause__, OSError):
                    raise
                export = None
            self._looked_at = place, export
        return self._looked_at[1]

    @property
    def _default_chunkings(self) -> tuple[Chunking, ...]:  # type: ignore[override]
        if (export := self._export()) is None or self.chunking is not None:
            return LMDataModule._default_chunkings
        rows, names = export.manifest.rows, ("chunking", "eval_chunking")
        return tuple(revive(name, rows[name], Chunking) for name in names)  # type: ignore[type-abstract]

    def _options(self) -> Options:
        # It may have been written since this object was made.
        export = self._export() or self._export(looks_again=True)
        self._take_rows_of(export)
        options = super()._options()
        if export and options.tokenizer in (None, "char"):
            options.tokenizer = export.tokenizer
        return options

    def _take_rows_of(self, export: Export | None) -> None:
        for name in ("seq_len", "batch_format"):
            if self._passed.get(name) is None:
                vars(self)[name] = export.manifest.rows[name] if export else getattr(Options, name)

    def _check_options(self) -> None:
        self._take_rows_of(export := self._export())
        super()._check_options()
        if self.dtype is not None:
            vars(self)["dtype"] = str(parse_dtype(self.dtype))
            self._save_argument("dtype", self.dtype)
        for name, harmless in _TEXT_OPTIONS.items():
            seeds_sample = name == "split_seed" and self.limit_by == "sample"
            if (value := getattr(self, name)) not in harmless and not seeds_sample:
                raise UserError(
                    f"{name}={value!r} does not apply to token files, whose ids are served as they "
                    "are and split by position. Leave it out."
                )
        for name in ("bos_token", "eos_token", "pad_token"):
            if self.tokenizer is None and not export and getattr(self, name) is not None:
                raise UserError(f"{name}= needs a tokenizer to look it up in. Pass tokenizer=.")
        if isinstance(self.tokenizer, str) and self.tokenizer == "char" and not export:
            raise UserError(
                'tokenizer="char" takes its alphabet from text, and token files have none. Leave '
                "tokenizer= out."
            )


@dataclass
class _TokenFiles(Corpus):
    path: PathsLike
    val_path: PathsLike | None
    test_path: PathsLike | None
    dtype: str | None

    def _origins(self, job: TokenizedCorpus) -> dict[str, list[TokenFile]]:
        dtype = None if self.dtype is None else parse_dtype(self.dtype)
        must_train = job.settings.split is not None or self.val_path is not None
        splits = open_splits(
            self.path,
            self.val_path,
            self.test_path,
            dtype,
            must_train=must_train,
            storage_options=job.settings.storage_options,
        )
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
        self, job: TokenizedCorpus, portion: Portion, limit: int | None, executor: Executor | None
    ) -> TokenStore:
        vocab_size = None if job.settings.tokenizer is None else job.tokenizer.vocab_size
        store = store_of(job.origins[portion.origin], vocab_size)
        return store if portion.is_whole else share_of_each(store, portion, vocab_size)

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
