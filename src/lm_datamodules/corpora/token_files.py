"""Token files that another tool wrote."""

from concurrent.futures import Executor
from dataclasses import KW_ONLY
from functools import cached_property
from typing import Any

from ..datamodule import LMDataModule
from ..datamodule.signature import generated_init
from ..datamodule.splits import Share, plan_splits
from ..errors import UserError
from ..reporting import counted
from ..sources.paths import PathsLike
from ..store import TokenStore, load_shared_tokenizer
from ..store.foreign import TokenFile, open_splits, parse_dtype, store_of
from ..tokenization import Tokenizer, TokenizerLike

# Options that work on text, and the values that leave finished tokens as they are.
_TEXT_OPTIONS = {
    "add_bos": (None,),
    "add_eos": (True,),
    "split_by": (None, "position"),
    "split_seed": (0,),
}


class _NoTokenizerError(UserError, AttributeError):
    """Also an AttributeError, so that `getattr(data, name, None)` finds that there is none."""


@generated_init(init=False)
class _PathFirst:
    """A dataclass takes its last base's fields first, which puts `path` ahead of `tokenizer`."""

    path: PathsLike


@generated_init()
class TokenFilesDM(LMDataModule, _PathFirst):
    """NumPy, nanoGPT, llm.c, Megatron, Dolma or datatrove token files, read in place.

    Args:
        path: A file, a folder, a glob, a Megatron stem or a list of them. Files and folders with
            "val" or "test" as a word of their name make up those splits.
        tokenizer: The one that wrote the files. With it, ids are checked as they are read, and
            `vocab_size`, `encode` and `decode` work.
        dtype: Of the ids, such as "uint16", for files that do not record it.
        val_path: The validation files. Without any, `split` holds some tokens out.
        test_path: The test files.
    """

    tokenizer: TokenizerLike | None = None
    dtype: str | Any | None = None
    _: KW_ONLY
    val_path: PathsLike | None = None
    test_path: PathsLike | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._stores: dict[str, TokenStore] = {}
        if self.dtype is not None:
            self.dtype = str(parse_dtype(self.dtype))
            if "dtype" in self.hparams:
                self.hparams["dtype"] = self.dtype

    def _forget(self) -> None:
        vars(self).pop("_files", None)
        self._stores = {}

    def _check_options(self) -> None:
        super()._check_options()
        for name, harmless in _TEXT_OPTIONS.items():
            seeds_sample = name == "split_seed" and self.limit_by == "sample"
            if (value := getattr(self, name)) not in harmless and not seeds_sample:
                raise UserError(
                    f"{name}={value!r} does not apply to token files, whose ids are served as they "
                    "are and split by position. Leave it out."
                )
        for name in ("bos_token", "eos_token", "pad_token"):
            if self.tokenizer is None and getattr(self, name) is not None:
                raise UserError(f"{name}= needs a tokenizer to look it up in. Pass tokenizer=.")
        if self._uses_characters:
            raise UserError(
                'tokenizer="char" takes its alphabet from text, and token files have none. Leave '
                "tokenizer= out."
            )

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise _NoTokenizerError(
                f"This {type(self).__name__} has no tokenizer, so it does not know its vocabulary. "
                'Pass the one that wrote the files, such as tokenizer="openai-community/gpt2".'
            )
        tokens = self.bos_token, self.eos_token, self.pad_token
        return load_shared_tokenizer(self.tokenizer, self._cache, *tokens)

    @cached_property
    def _files(self) -> dict[str, list[TokenFile]]:
        dtype = None if self.dtype is None else parse_dtype(self.dtype)
        must_train = self.split is not None or self.val_path is not None
        splits = open_splits(self.path, self.val_path, self.test_path, dtype, must_train=must_train)
        for split, files in splits.items():
            first = files[0].head.path
            self._say_once(f"{split} files: {counted(len(files), 'file')}, from {first}")
            for note in {file.note for file in files if file.note}:
                self._say_once(f"note: {note}")
            if self.tokenizer is not None and first.with_name("meta.pkl").exists():
                self._say_once(
                    "note: meta.pkl is beside the files, so their ids may be nanoGPT's characters "
                    "and not this tokenizer's."
                )
        return splits

    def _shares(self) -> dict[str, Share]:
        return plan_splits(self._files, self.split)

    def _default_split_by(self) -> str:
        return "position"

    def _bos_and_pad(self) -> tuple[int | None, int]:
        return (None, 0) if self.tokenizer is None else super()._bos_and_pad()

    def _tokens(self, share: Share, limit: int | None, executor: Executor | None) -> TokenStore:
        if share.origin not in self._stores:
            vocab_size = None if self.tokenizer is None else self.vocab_size
            self._stores[share.origin] = store_of(self._files[share.origin], vocab_size)
        return self._stores[share.origin]
