"""Telling preference data, whose good answers lie beside its turns, from conversations."""

from collections.abc import Mapping
from typing import Any

from ..sources.turns import TAKE_THE_GOOD, TURNS, is_turns


def preference_fault(record: Mapping[str, Any], answer_is_chosen: bool) -> tuple[str, str] | None:
    """The cause and the fix, if the record has a chosen answer that its turns lack."""
    if record.get("chosen_response") is not None:
        fix = 'lambda r: {"prompt": r["prompt"], "completion": r["chosen_response"]}'
        return 'it is preference data, with "chosen_response"', TAKE_THE_GOOD + fix
    if not isinstance(record.get("chosen"), str | list | tuple | Mapping) or answer_is_chosen:
        return None
    chosen = record["chosen"]
    key = next((key for key in TURNS if record.get(key) is not None), None)
    if is_turns(chosen) and len(chosen) > 1:
        fix = '{"messages": r["chosen"]}'
    elif key:
        fix = f'{{**r, "{key}": None, "prompt": r["{key}"], "completion": r["chosen"]}}'
    elif "instruction" in record:
        fix = '{**r, "output": r["chosen"]}'
    else:
        asked = next((key for key in ("prompt", "question", "input") if key in record), "prompt")
        fix = f'{{**r, "prompt": r["{asked}"], "completion": r["chosen"]}}'
    return 'it is preference data, with "chosen" and "rejected"', f"{TAKE_THE_GOOD}lambda r: {fix}"
