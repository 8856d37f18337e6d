"""Where a long text can be cut so that its pieces, encoded apart, give the ids of the whole.

A tokenizer finds added tokens, normalizes, splits into words and encodes each word alone. A cut is
safe if no stage can look across it. Any stage that is not recognized here means no cuts at all.

These patterns also divide files into shards, so changing one needs a new cache key. Where they find
nothing, `probed_cuts` looks closer, and that changes no stored byte.
"""

import re
from collections.abc import Callable
from typing import Any

Stage = dict[str, Any]

# Python counts more characters as whitespace than Rust does, so its \S is the narrower one.
# Not after a bracket, which may end an added token that takes the whitespace after it.
_BEFORE_WHITESPACE = r"(?<=[^\s>\]])(?=[ \r\n])"
_BETWEEN_WORDS = r"(?<=[A-Za-z])(?= [A-Za-z])"
_BEFORE_LINE = r"(?<=\n)(?=[A-Za-z\u4e00-\u9fa5])"

# The word patterns of Llama 3 and Qwen. Neither looks behind. A word may start with one space but
# not with a line end, and none runs from a letter into a space.
_KNOWN_PATTERNS = {
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
    + digits
    + r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    for digits in (r"\p{N}", r"\p{N}{1,3}")
}
# These work a character or a grapheme at a time, and an ASCII space starts a new one.
LOCAL_NORMALIZERS = {
    *("NFC", "NFD", "NFKC", "NFKD", "Lowercase", "StripAccents", "BertNormalizer", "Precompiled")
}
WHITESPACE_SPLITTERS = {"Whitespace", "WhitespaceSplit", "BertPreTokenizer"}


def find_cut_points(part_of: Callable[[str], Any]) -> re.Pattern[str] | None:
    """The safe cuts for the tokenizer whose tokenizer.json `part_of` reads by key."""
    normalizers = stages_of(part_of("normalizer"))
    splitters = stages_of(part_of("pre_tokenizer"))
    if any(_spans_a_cut(token) for token in part_of("added_tokens")):
        return None
    if not all(stage["type"] in LOCAL_NORMALIZERS for stage in normalizers):
        return None
    # Splitting digits off only adds boundaries, wherever the text is cut.
    splitters = [stage for stage in splitters if stage["type"] != "Digits"]
    if not splitters:
        return None
    # Other normalizers may drop the character beside a cut, unless it is an ASCII letter.
    keeps_characters = all(stage["type"] == "NFC" for stage in normalizers)
    first = splitters[0]
    # A piece that starts with a space is given no other, so only such cuts are safe with this.
    adds_space = any(stage.get("add_prefix_space") for stage in splitters)
    cuts_freely = keeps_characters and not adds_space
    if any(stage.get("prepend_scheme") == "first" for stage in splitters[1:]):
        return None
    if first["type"] == "ByteLevel" and first.get("use_regex", True):
        # In GPT-2's pattern whitespace only ever starts a word or makes up all of it.
        return re.compile(_BEFORE_WHITESPACE if cuts_freely else _BETWEEN_WORDS)
    if splits_by_known_pattern(first):
        return re.compile(_BETWEEN_WORDS + (f"|{_BEFORE_LINE}" if cuts_freely else ""))
    if first["type"] in WHITESPACE_SPLITTERS or _keeps_words_apart(splitters, part_of("model")):
        return re.compile(_BETWEEN_WORDS)
    return None


def stages_of(stage: Stage | None) -> list[Stage]:
    if stage is None:
        return []
    if stage["type"] != "Sequence":
        return [stage]
    members = stage.get("normalizers") or stage.get("pretokenizers") or []
    return [leaf for member in members for leaf in stages_of(member)]


def _spans_a_cut(token: dict[str, Any]) -> bool:
    """Whether an added token can hold a cut, or depends on the text beyond one."""
    content = token["content"]
    reaches_out = token["rstrip"] or token["single_word"]
    is_bracketed = re.fullmatch(r"\S+[>\]]", content)
    return bool((reaches_out and not is_bracketed) or re.search(r"\S\s|\n\S", content))


def splits_by_known_pattern(stage: Stage) -> bool:
    return (
        stage["type"] == "Split"
        and stage["pattern"].get("Regex") in _KNOWN_PATTERNS
        and (stage["behavior"], stage["invert"]) == ("Isolated", False)
    )


def _keeps_words_apart(splitters: list[Stage], model: Stage) -> bool:
    """SentencePiece style: a space becomes a mark, and no token runs from a letter into one."""
    first = splitters[0]
    if first["type"] != "Metaspace":
        return False
    if first.get("split", True):
        return True
    joined = re.compile(f"[A-Za-z]{re.escape(first['replacement'])}")
    return (
        len(splitters) == 1
        and model["type"] == "BPE"
        and not any(map(model.get, ("continuing_subword_prefix", "end_of_word_suffix")))
        and not model.get("ignore_merges")
        and first["replacement"] in model["vocab"]
        and not any(joined.search(token) for token in model["vocab"])
    )
