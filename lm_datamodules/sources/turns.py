"""The fields by which a record is known to be a conversation."""

from collections.abc import Mapping
from typing import Any

TURNS = ("messages", "conversations", "conversation")
# Where unpaired preference data says whether an answer is good.
LABELS = ("label", "kto_tag")
# What a record may have beside its turns.
SETTINGS = ("system", "tools", "chat_template_kwargs")
TAKE_THE_GOOD = "Take the good answers with transform="


def is_turns(value: Any) -> bool:
    first = value[0] if isinstance(value, list | tuple) and value else None
    return isinstance(first, Mapping) and any(
        str(key).strip().casefold() in ("role", "from") for key in first
    )


def label_fault(record: Mapping[str, Any]) -> tuple[str, str] | None:
    """The cause and the fix, if the record's answer is labelled as a bad one."""
    for key in LABELS:
        if str(record.get(key)).strip().lower() in ("false", "0"):
            function = f'lambda r: None if str(r["{key}"]).lower() in ("false", "0") else r'
            return f'"{key}" is false, which marks a bad answer', TAKE_THE_GOOD + function
    return None
