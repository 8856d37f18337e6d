"""The names that people give to splits. They decide which rows are held out: do not change them."""

import re
from collections.abc import Callable, Collection, Sequence

from .errors import UserError

SPLITS = ("train", "val", "test")
# In order of preference, for a dataset that has several.
NAMES = {"train": ("train",), "val": ("validation", "valid", "val", "dev"), "test": ("test",)}
# The names of files go by two more.
SPLIT_OF_WORD = {name: split for split, names in NAMES.items() for name in names} | {
    "training": "train",
    "eval": "val",
}
# Since edition 2, they go by all that `datasets` knows.
_WORDS = SPLIT_OF_WORD | {"testing": "test", "eval": "eval", "evaluation": "eval"}
_LETTERS = r"[^\W\d_]+"


def splits_of(names: Sequence[str]) -> list[str | None]:
    """The split that each relative path is named for. "eval" is validation if nothing else is."""
    splits = [_WORDS.get(_word_in(name)) for name in names]
    of_eval = "test" if "val" in splits else "val"
    return [of_eval if split == "eval" else split for split in splits]


def beside_its_word(name: str) -> tuple[str, ...]:
    """The other words of a path, up to the folder or file that names its split, ".txt" aside."""
    word, words = _word_in(name), []
    for level in re.sub(r"\.(txt|text|raw)(\.\w+)?$", "", name.casefold()).split("/"):
        words += re.findall(_LETTERS, level)
        if word in words:
            break
    return tuple(other for other in words if other not in (word, "of"))


def _word_in(name: str) -> str:
    folders = name.casefold().split("/")[:-1]
    # A folder that is named for a split outranks any word in the names beneath it.
    words = [*reversed(folders), *reversed(re.findall(_LETTERS, name.casefold()))]
    return next((word for word in words if word in _WORDS), "")


def match_splits(
    theirs: Collection[str], is_split_again: bool, say: Callable[[str], None]
) -> dict[str, str]:
    """The dataset's name for each of our splits that it has."""
    kept = {
        ours: found[0]
        for ours, names in NAMES.items()
        if (found := [name for name in names if name in theirs])
    }
    # As in UltraChat, whose other splits are for later stages.
    kept = kept or {ours: name for ours in ("train", "test") if (name := f"{ours}_sft") in theirs}
    unused = ", ".join(f'"{name}"' for name in theirs if name not in kept.values())
    if not kept:
        raise UserError(
            f"The dataset has no train, validation or test split (found: {unused or 'none'}). "
            'Load it, and pass DatasetDict({"train": ..., "validation": ...}).'
        )
    if unused:
        say(f"does not use the splits {unused}.")
    if "val" not in kept and "test" in kept and not is_split_again:
        say("has no validation split, so it validates on the test split.")
        kept["val"] = kept["test"]
    return kept
