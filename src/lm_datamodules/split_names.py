"""The names that people give to splits. They decide which rows are held out: do not change them."""

from collections.abc import Callable, Collection

from .errors import UserError

SPLITS = ("train", "val", "test")
# In order of preference, for a dataset that has several.
NAMES = {"train": ("train",), "val": ("validation", "valid", "val", "dev"), "test": ("test",)}
HELD_OUT_PATTERN = "|".join(NAMES["val"] + NAMES["test"])
# The folders of token files go by two more.
SPLIT_OF_WORD = {name: split for split, names in NAMES.items() for name in names} | {
    "training": "train",
    "eval": "val",
}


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
