"""From a `Tokenizer` to plain values for a checkpoint, and from those to one of Transformers."""

from collections.abc import Mapping
from typing import Any

import tokenizers
from tokenizers import decoders, models, pre_tokenizers, processors

from .base import ByteTokenizer, CharTokenizer, Tokenizer
from .json_tokenizer import _BYTE_OF, JsonTokenizer

_FIELDS = (
    *("name", "added", "added_ids", "bos_id", "eos_id", "pad_id", "prefix", "suffix"),
    *("chat_templates", "special_tokens", "split_special_tokens"),
)


def describe(tokenizer: Tokenizer) -> dict[str, Any]:
    """One that is written in Python has no `spec`, and is loaded again by its name."""
    values = {field: getattr(tokenizer, field, False) for field in _FIELDS}
    if isinstance(tokenizer, ByteTokenizer | CharTokenizer):
        return values | {"spec": _as_json(tokenizer)}
    return values | {"spec": tokenizer.spec if isinstance(tokenizer, JsonTokenizer) else None}


def to_transformers(values: Mapping[str, Any]) -> Any:
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    result: Any
    if values["spec"] is None:
        result = AutoTokenizer.from_pretrained(values["name"], trust_remote_code=False)
        result.add_tokens(list(values["added"]), special_tokens=True)
    else:
        backend = tokenizers.Tokenizer.from_str(values["spec"])
        if around := {f"t{id_}": id_ for id_ in (*values["prefix"], *values["suffix"])}:
            before, after = ([f"t{id_}" for id_ in values[side]] for side in ("prefix", "suffix"))
            backend.post_processor = processors.TemplateProcessing(
                single=[*before, "$A", *after],
                special_tokens=[
                    {"id": key, "ids": [id_], "tokens": [backend.id_to_token(id_)]}
                    for key, id_ in around.items()
                ],
            )
        result = PreTrainedTokenizerFast(
            tokenizer_object=backend,
            split_special_tokens=values["split_special_tokens"],
            **values["special_tokens"],
        )
    for role in ("bos", "eos", "pad"):
        if (id_ := values[f"{role}_id"]) is not None:
            setattr(result, f"{role}_token", result.convert_ids_to_tokens(id_))
    templates = dict(values["chat_templates"])
    result.chat_template = (
        templates["default"] if [*templates] == ["default"] else templates or None
    )
    return result


def _as_json(tokenizer: ByteTokenizer | CharTokenizer) -> str:
    """A BPE with no merges gives the same ids."""
    written = {byte: point for point, byte in _BYTE_OF.items()}
    symbols = getattr(tokenizer, "alphabet", None) or [chr(written.get(b, b)) for b in range(256)]
    backend = tokenizers.Tokenizer(models.BPE({s: id_ for id_, s in enumerate(symbols)}, []))
    backend.decoder = decoders.Fuse()
    if isinstance(tokenizer, ByteTokenizer):
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(tokenizer._past_symbols())
    return str(backend.to_str())
