"""From whatever the user passes as `tokenizer=` to a `Tokenizer`."""

import copy
import json
import os
from collections.abc import Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, TypeAlias

import tokenizers
import xxhash

from ..cache import digest_of
from ..errors import MissingFileError, UserError, first_line
from .base import ByteTokenizer, Encoded, Tokenizer
from .json_tokenizer import JsonTokenizer

# A Hub name, a folder, a tokenizer.json, "char", "byte", or a Transformers or `tokenizers` object.
TokenizerLike: TypeAlias = str | os.PathLike[str] | Any

_ROLES = ("bos", "eos", "pad")
_SNAPSHOT_FIELDS = ("bos_id", "eos_id", "pad_id", "prefix", "suffix")
# Older snapshots lack these.
_CHAT_FIELDS = ("chat_templates", "special_tokens")


def load_tokenizer(
    spec: TokenizerLike,
    bos_token: str | None = None,
    eos_token: str | None = None,
    pad_token: str | None = None,
    special_tokens: Sequence[str] | None = None,
) -> Tokenizer:
    """Take a snapshot of `spec`, which is left as it was. Named tokens replace its own."""
    tokenizer = _load(spec)
    if special_tokens:
        tokenizer = tokenizer.with_specials(special_tokens)
    for role, token in zip(_ROLES, (bos_token, eos_token, pad_token), strict=True):
        if token is None:
            continue
        if (id_ := tokenizer.token_to_id(token)) is None:
            raise UserError(
                f"{role}_token={token!r} is not a token of {tokenizer.name}. Name one that is in "
                "its vocabulary, or add it with special_tokens=."
            )
        setattr(tokenizer, f"{role}_id", id_)
        tokenizer.special_tokens = {**tokenizer.special_tokens, f"{role}_token": token}
    return tokenizer


def snapshot(tokenizer: Tokenizer) -> dict[str, Any] | None:
    """`tokenizer` as plain values that `load_tokenizer` takes back, if it has such a form."""
    if not isinstance(tokenizer, JsonTokenizer):
        return None
    fields = ("name", "spec", "split_special_tokens", *_SNAPSHOT_FIELDS, *_CHAT_FIELDS)
    return {field: getattr(tokenizer, field) for field in fields}


def _load(spec: TokenizerLike) -> Tokenizer:
    if isinstance(spec, Tokenizer):
        return copy.copy(spec)
    if isinstance(spec, str | os.PathLike):
        return _from_name_or_base(os.fspath(spec))
    if isinstance(spec, tokenizers.Tokenizer):
        return _from_backend("tokenizer", spec, spec.encode_special_tokens)
    if isinstance(spec, Mapping) and "spec" in spec:
        return _from_snapshot(spec)
    if hasattr(spec, "added_tokens_decoder"):
        return _from_transformers(spec.name_or_path or type(spec).__name__, spec)
    raise UserError(
        f"tokenizer= got a {type(spec).__name__}. Pass a Hub name, a folder, a tokenizer.json, "
        'a Transformers or `tokenizers` tokenizer, "char" or "byte".'
    )


def _from_name_or_base(name: str) -> Tokenizer:
    """An adapter that was saved with no tokenizer takes its base model's."""
    try:
        return _from_name(name)
    except UserError as error:
        is_model = name != "char" and not isinstance(error, MissingFileError)
        if not is_model or (base := adapter_base(name)) is None:
            raise
        if any(model_file(name, file) for file in ("tokenizer_config.json", "tokenizer.json")):
            raise  # Its own is damaged, and may differ from the base model's.
    try:
        return _from_name(base)
    except UserError as error:
        raise UserError(f'{name} is an adapter for "{base}". {error}') from None


def _from_name(name: str) -> Tokenizer:
    if name == "byte":
        return ByteTokenizer()
    if name == "char":
        raise UserError(
            'tokenizer="char" takes its characters from a text corpus, and there is none here. '
            'Pass "byte" or another tokenizer.'
        )
    path = Path(name).expanduser()
    if not path.exists() and (name.startswith((".", "/", "~")) or path.suffix == ".json"):
        raise MissingFileError(f"tokenizer={name!r}: no such file or folder. Check the path.")
    if [file.name for file in path.glob("*.json")] == ["tokenizer.json"]:
        path /= "tokenizer.json"
    try:
        if path.is_file():
            loaded = tokenizers.Tokenizer.from_str(path.read_text(encoding="utf-8-sig"))
        else:
            from transformers import AutoTokenizer

            loaded = AutoTokenizer.from_pretrained(
                path if path.is_dir() else name, trust_remote_code=False
            )
    except Exception as error:  # `tokenizers` raises a bare Exception
        raise UserError(
            f"Could not load tokenizer={name!r}: {first_line(error)}. Pass a Hub name that you "
            'can reach, a folder, a tokenizer.json, a tokenizer object, "char" or "byte".'
        ) from error
    tokenizer = _load(loaded)
    tokenizer.name = name
    return tokenizer


def _from_snapshot(values: Mapping[str, Any]) -> Tokenizer:
    tokenizer = JsonTokenizer(values["name"], values["spec"], values["split_special_tokens"])
    for field in _SNAPSHOT_FIELDS:
        value = values[field]
        setattr(tokenizer, field, tuple(value) if isinstance(value, list) else value)
    for field in _CHAT_FIELDS:
        setattr(tokenizer, field, dict(values.get(field, {})))
    return tokenizer


def _from_backend(name: str, backend: Any, split_special_tokens: bool) -> Tokenizer:
    tokenizer = JsonTokenizer(name, backend.to_str(), split_special_tokens)
    if (vocab_size := tokenizer.vocab_size) == 0:
        raise UserError(f"The tokenizer {name} has an empty vocabulary. Pass a trained one.")
    if backend.post_processor is not None:
        # A stand-in text of one token shows what goes around it, whatever the vocabulary.
        stand_in = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": vocab_size}, "a"))
        stand_in.post_processor = backend.post_processor
        _note_surroundings(tokenizer, stand_in.encode("a").ids, vocab_size)
    if tokenizer.bos_id is not None and (bos := backend.id_to_token(tokenizer.bos_id)):
        tokenizer.special_tokens = {"bos_token": bos}
    return tokenizer


def _from_transformers(name: str, original: Any) -> Tokenizer:
    from transformers import PreTrainedTokenizerFast

    if _is_hollow(original):
        raise UserError(
            f"The tokenizer {name} has an empty vocabulary, as when a model is saved without its "
            "tokenizer. Pass the one that the model was trained with, or save it in that folder."
        )
    encodes_in_rust = isinstance(original, PreTrainedTokenizerFast) and all(
        getattr(type(original), method, None) is getattr(PreTrainedTokenizerFast, method, None)
        for method in ("__call__", "_encode_plus", "_batch_encode_plus")
    )
    if encodes_in_rust:
        tokenizer = _from_backend(name, original.backend_tokenizer, original.split_special_tokens)
    else:
        tokenizer = PythonTokenizer(name, original)
        _note_surroundings(tokenizer, copy.deepcopy(original).encode("a"), *tokenizer.encode("a"))
    for role in _ROLES:
        if (id_ := getattr(original, f"{role}_token_id")) is not None:
            setattr(tokenizer, f"{role}_id", id_)
    templates = original.chat_template or {}
    tokenizer.chat_templates = (
        {"default": templates} if isinstance(templates, str) else dict(templates)
    )
    tokenizer.special_tokens = dict(original.special_tokens_map)
    return tokenizer


def _is_hollow(original: Any) -> bool:
    """Finding no vocabulary file, Transformers makes a tokenizer of little but markers."""
    added = {token.content for token in original.added_tokens_decoder.values()}
    special = set(original.all_special_tokens)
    backend = getattr(original, "backend_tokenizer", None)
    if backend and backend.get_vocab_size(with_added_tokens=False) > len(added | special) + 1:
        return False  # Listing a large vocabulary is slow.
    # Added tokens count if they are words: a small alphabet may be made of nothing else.
    ordinary = (
        token
        for token in original.get_vocab()
        if token not in special and (token not in added or token.isalnum())
    )
    return len(list(islice(ordinary, 2))) < 2


def _note_surroundings(tokenizer: Tokenizer, with_specials: list[int], *text: int) -> None:
    start = with_specials.index(text[0])
    tokenizer.prefix = tuple(with_specials[:start])
    tokenizer.suffix = tuple(with_specials[start + len(text) :])
    if tokenizer.prefix:
        tokenizer.bos_id = tokenizer.prefix[0]


def model_file(name: str, file: str) -> str | None:
    """The path of a file of a model's folder or Hub repository, if it can be had."""
    from transformers.utils.hub import cached_file

    if os.path.isfile(name := os.path.expanduser(name)):
        return None
    try:
        path: str | None = cached_file(name, file)
    except (OSError, ValueError):
        return None
    return path


def adapter_base(name: str) -> str | None:
    """The model that the adapter `name` goes on, or None if `name` is no adapter."""
    if (path := model_file(name, "adapter_config.json")) is None:
        return None
    try:
        base = json.loads(Path(path).read_bytes())["base_model_name_or_path"]
    except (KeyError, TypeError, ValueError):
        base = None
    if not base or not isinstance(base, str):
        raise UserError(
            f'{path} names no base model. Set its "base_model_name_or_path" to the Hub name or '
            "folder of the model that the adapter was trained on."
        )
    return base


class PythonTokenizer(Tokenizer):
    """A Transformers tokenizer whose rules are in Python code, such as ByT5's."""

    def __init__(self, name: str, original: Any) -> None:
        self.name = name
        self._copy = copy.deepcopy(original)
        self._options = {"add_special_tokens": False, "verbose": False}
        self._vocab: dict[str, int] = original.get_vocab()
        self.vocab_size = max(self._vocab.values()) + 1
        self.digest = digest_of([self._vocab, *_rules(original)])

    def encode_batch(self, texts: list[str]) -> Encoded:
        if not texts:
            return Encoded.from_lists([])
        return Encoded.from_lists(self._copy(texts, **self._options)["input_ids"])

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._copy.decode(list(ids)))

    def token_to_id(self, token: str) -> int | None:
        return self._vocab.get(token)

    def _add(self, tokens: tuple[str, ...]) -> None:
        original = copy.deepcopy(self._copy)
        original.add_tokens(list(tokens), special_tokens=True)
        vars(self).update(vars(PythonTokenizer(self.name, original)))

    def special_texts(self) -> list[str]:
        added = self._copy.added_tokens_decoder.values()
        return sorted({*self._copy.all_special_tokens, *(t.content for t in added if t.special)})

    def without_specials(self) -> Tokenizer:
        plain = copy.copy(self)
        plain._options = self._options | {"split_special_tokens": True}
        return plain


def _rules(tokenizer: Any) -> list[object]:
    """All that can be seen of how it splits text: class, settings, merges and model."""
    settings = {
        key: value
        for key, value in (tokenizer.init_kwargs | vars(tokenizer)).items()
        if isinstance(value, bool | int | float | str) and not key.endswith(("_path", "_file"))
    }
    rules: list[object] = [
        type(tokenizer).__qualname__,
        settings,
        repr(tokenizer.added_tokens_decoder),
        list(getattr(tokenizer, "bpe_ranks", ())),
    ]
    if model := getattr(tokenizer, "sp_model", None):
        rules.append(xxhash.xxh3_128_hexdigest(model.serialized_model_proto()))
    if backend := getattr(tokenizer, "backend_tokenizer", None):
        spec = json.loads(backend.to_str())
        rules += [spec[part] for part in ("normalizer", "pre_tokenizer", "model")]
    return rules
