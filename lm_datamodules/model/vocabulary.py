"""Which tokenizer a pretrained model was made for, and whether another one fits it."""

import os
import re
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from huggingface_hub import try_to_load_from_cache
from transformers import PreTrainedModel
from transformers.utils.hub import cached_file

from ..cache import cache_root
from ..errors import UserError, first_line
from ..loading.ranks import tell
from ..sources.hub import once_per_job, patiently
from ..tokenization import Tokenizer
from ..tokenization.loading import adapter_base
from ..tokens import load_shared_tokenizer
from .models import Model, embedding_size, submodules

CacheDir = str | os.PathLike[str] | None

_FILES = ("tokenizer_config.json", "tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt")
_MARKER = re.compile(rb"<.+>|\[.+\]")
_NOTE = "_lm_datamodules_tokenizer"
# Each model's own tokenizer, by name. Loading takes a second, and a model is scored many times.
_LOADED: WeakKeyDictionary[Any, dict[str, Tokenizer]] = WeakKeyDictionary()
_ON_PURPOSE = "To use another vocabulary on purpose, pass allow_other_tokenizer=True."


def own_tokenizer(module: Model, cache: CacheDir = None) -> str | None:
    """The name of the tokenizer of the pretrained Transformers model in `module`, if it has one."""
    if not (name := tokenizer_source(module)):
        return None
    look = partial(has_tokenizer, name)
    if name == "byte" or os.path.exists(name):
        return name if look() else None
    return name if once_per_job(["has tokenizer", name], look, cache_root(cache)) else None


def check_vocabulary(
    module: Model, tokenizer: Tokenizer, allow_other: bool = False, cache: CacheDir = None
) -> None:
    """Refuse a tokenizer that gives the model's ids other meanings, or has ids that it lacks."""
    if not allow_other:
        if (own := load_own_tokenizer(module, cache)) is None:
            check_size_alone(module, tokenizer, f"Pass the model's own tokenizer. {_ON_PURPOSE}")
        elif conflict := other_meaning(tokenizer, own):
            raise UserError(
                f"The tokenizer {tokenizer.name} is not the one that the model was trained with: "
                f'{conflict}. Pass tokenizer="{own.name}". {_ON_PURPOSE}'
            )
    if ids_taken(module, allow_other):
        check_embedding(module, tokenizer)


def ids_taken(module: Model, may_map_ids: bool) -> int | None:
    """The rows of the model's embedding. A module of the user's own may map the ids first."""
    transformer = _main_transformer(module)
    return None if may_map_ids and transformer is None else embedding_size(transformer or module)


def check_size_alone(module: Model, tokenizer: Tokenizer, fix: str) -> None:
    """With no tokenizer to compare with, refuse one far too small for a pretrained model."""
    source = tokenizer_source(module)
    if (
        source
        and (size := embedding_size(_main_transformer(module)) or 0) > 2 * tokenizer.vocab_size
    ):
        raise UserError(
            f"The tokenizer {tokenizer.name} has {tokenizer.vocab_size:,} tokens, but {source} "
            f"was made for {size:,}. {fix}"
        )


def check_embedding(module: Model, tokenizer: Tokenizer) -> None:
    """Refuse a tokenizer that has ids past the model's embedding."""
    transformer = _main_transformer(module)
    if (size := embedding_size(transformer or module)) and tokenizer.vocab_size > size:
        fix = (
            f"call resize_token_embeddings({tokenizer.vocab_size}) on it"
            if transformer
            else "pass allow_other_tokenizer=True if the module maps the ids itself"
        )
        if tokenizer.added and tokenizer.vocab_size - len(tokenizer.added) <= size:
            raise UserError(
                f"special_tokens= makes {tokenizer.vocab_size:,} tokens, but the model's embedding "
                f"has {size:,}. Give the model vocab_size={tokenizer.vocab_size}, or {fix}."
            )
        raise UserError(
            f"The tokenizer {tokenizer.name} has {tokenizer.vocab_size:,} tokens, but the model's "
            f"embedding has {size:,}, so it has no row for {tokenizer.decode([size])!r} (id "
            f"{size}). Pass the model's own tokenizer, give the model "
            f"vocab_size={tokenizer.vocab_size}, or {fix}."
        )


def check_added_tokens(tokenizer: Tokenizer, trained: Mapping[str, int]) -> None:
    """Refuse a tokenizer in which an id that `special_tokens=` once added is another token."""
    for token, id_ in trained.items():
        if id_ < tokenizer.vocab_size and tokenizer.token_to_id(token) != id_:
            raise UserError(
                f"The model was trained with {token!r} as id {id_}, which is now "
                f"{tokenizer.decode([id_])!r}. Start special_tokens= with {list(trained)}, in that "
                f"order. {_ON_PURPOSE}"
            )


def check_rows_saved(tokenizer: Tokenizer, rows: int | None) -> None:
    """Refuse a checkpoint whose embedding, of so many rows, lacks some of the added tokens."""
    if rows and tokenizer.added and tokenizer.vocab_size > rows:
        raise UserError(
            f"special_tokens= makes {tokenizer.vocab_size:,} tokens, but the checkpoint's "
            f"embedding has {rows:,}. Start a new run from CausalLM.load_from_checkpoint(path), "
            "with no ckpt_path."
        )


def load_own_tokenizer(module: Model, cache: CacheDir = None) -> Tokenizer | None:
    """The model's own tokenizer, to compare with. None if it cannot be had."""
    if (name := own_tokenizer(module, cache)) is None:
        return None
    loaded = _LOADED.setdefault(_main_transformer(module), {})
    try:
        if name not in loaded:
            loaded[name] = load_shared_tokenizer(name, cache_root(cache))
        return loaded[name]
    except UserError as error:
        tell(f"The tokenizer of {name} is not at hand ({first_line(error.__cause__ or error)}).")
        return None


def other_meaning(given: Tokenizer, own: Tokenizer) -> str | None:
    """The first id that means one thing in `given` and another in `own`, in words."""
    if given.digest == own.digest:
        return None
    meanings = own.spellings()
    known = set(meanings)
    for id_, (new, old) in enumerate(zip(given.spellings(), meanings, strict=False)):
        if new == old or not (new and old):
            continue
        # A reserved token that was given a name is as good as an added one.
        if new not in known and _MARKER.fullmatch(new) and _MARKER.fullmatch(old):
            continue
        if (text := given.decode([id_])) != (own_text := own.decode([id_])):
            return f"id {id_} is {text!r} in {given.name} and {own_text!r} in {own.name}"
    return None


def tokenizer_source(module: Model) -> str:
    """Where the model's tokenizer would be, or "" if its ids have no meanings yet."""
    transformer = _main_transformer(module)
    # A config from the Hub has a name too. Only loading weights leaves this attribute.
    is_loaded = hasattr(transformer, "_weight_conversions")
    return str(getattr(transformer, _NOTE, transformer.name_or_path if is_loaded else ""))


def note_tokenizer_source(module: Model, name: str) -> None:
    """For a model whose tokenizer is not where Transformers says that its weights came from."""
    if (transformer := _main_transformer(module)) is not None:
        setattr(transformer, _NOTE, name)


def _main_transformer(module: Model) -> Any:
    """One that is trained comes before a frozen teacher."""

    def rank(part: Any) -> tuple[bool, bool]:
        return part.can_generate(), any(weight.requires_grad for weight in part.parameters())

    found = (part for part in submodules(module) if isinstance(part, PreTrainedModel))
    return max(found, key=rank, default=None)


def has_tokenizer(name: str) -> bool:
    if name == "byte" or os.path.isfile(name):
        return True
    fetch = partial(cached_file, name, _raise_exceptions_for_missing_entries=False)
    try:
        if os.path.isdir(name):
            found = any(Path(name, file).exists() for file in _FILES)
        else:
            is_cached = any(isinstance(try_to_load_from_cache(name, f), str) for f in _FILES)
            found = is_cached or any(patiently(partial(fetch, file)) for file in _FILES)
    except (OSError, ValueError):
        return True  # It is out of reach, which loading it will say.
    return found or ((base := adapter_base(name)) not in (None, name) and has_tokenizer(str(base)))
