"""Where a long text can be cut so that its pieces, encoded apart, give the ids of the whole.

A tokenizer finds added tokens, normalizes, splits into words and encodes each word alone. A cut is
safe if no stage can look across it. Any stage that is not recognized here means no cuts at all.

These patterns also divide files into shards, so changing one needs a new cache key. Where they find
nothing, `ProbedCuts` looks closer, and that changes no stored byte.
"""

import re
import unicodedata
from collections.abc import Callable, Iterator
from itertools import chain, islice, product
from typing import Any

import msgspec

from .base import Cut

Stage = dict[str, Any]

# What SentencePiece writes for a space.
MARK = "▁"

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


# Symbols, enough for the tokens from two different starts to fall into step.
_SETTLING = 24


class Merges:
    """Finds where BPE leaves a boundary inside a word, whatever the rest of the word is.

    Merges on the two sides of a boundary that no token crosses do not affect each other. So between
    any two boundaries of a word, its tokens are those of that stretch encoded alone.
    """

    def __init__(self, spec: Stage, model: Any) -> None:
        self._spec = spec
        self._model = model
        self._vocab = vocab = spec["vocab"]
        self._longest_from: dict[str, int] = {}
        for token in vocab:
            self._longest_from[token[:1]] = max(len(token), self._longest_from.get(token[:1], 0))
        self._longest = max(self._longest_from.values(), default=0)
        self._has_all_bytes = spec.get("byte_fallback") and all(
            f"<0x{byte:02X}>" in vocab or (byte < 128 and chr(byte) in vocab) for byte in range(256)
        )
        # How many symbols to each side a proof looks at.
        self.reach = 2 * (self._longest + _SETTLING)

    @staticmethod
    def of(spec: Stage, model: Any) -> "Merges | None":
        """None for other models, whose choice at one end of a word can depend on the other."""
        marks_ends = spec.get("continuing_subword_prefix") or spec.get("end_of_word_suffix")
        return Merges(spec, model) if spec["type"] == "BPE" and not marks_ends else None

    def keeps_apart(self, symbol: str) -> bool:
        """Whether this, like any symbol outside the vocabulary, parts the tokens around it."""
        unknown = self._spec.get("unk_token")
        stand_ins = ("<0x", unknown) if unknown else ("<0x",)
        merges = str(msgspec.json.decode(self._spec["merges"]))
        return (
            bool(self._has_all_bytes or unknown)
            and not self._spec.get("ignore_merges")
            and not any(symbol in token for token in self._vocab)
            and not any(part in merges for part in stand_ins)
        )

    def never_joins(self, symbols: str, at: int) -> bool:
        return self._knows(symbols[at]) and self._next_boundaries(symbols, at) == {at}

    def leaves_boundary(self, symbols: str, at: int) -> bool:
        """Try every place where the word may have a boundary, some way to each side of `at`."""
        if min(at, len(symbols) - at) < self.reach or not all(map(self._knows, set(symbols))):
            return False
        starts = self._next_boundaries(symbols, at - self._longest - _SETTLING)
        stops = self._next_boundaries(symbols, at + _SETTLING)
        return all(
            self._ids(symbols[start:stop])
            == self._ids(symbols[start:at]) + self._ids(symbols[at:stop])
            for start, stop in product(starts, stops)
        )

    def _next_boundaries(self, symbols: str, at: int) -> set[int]:
        """One of these is a boundary: `at`, or the end of a token that could cross it."""
        return {at} | {
            stop
            for start in range(at - self._longest, at)
            for stop in range(at + 1, start + self._longest_from.get(symbols[start], 0) + 1)
            if symbols[start:stop] in self._vocab
        }

    def _knows(self, symbol: str) -> bool:
        return bool(self._has_all_bytes or symbol in self._vocab)

    def _ids(self, symbols: str) -> list[int]:
        return [token.id for token in self._model.tokenize(symbols)]


# A private-use character. It takes the mark that SentencePiece puts before a text.
_LEAD = "\U0010fffd"
_LIKELY = (re.compile(r"\s(?<=\S\s)"), re.compile(r"\W(?<=\w\W)"))
_TRIES = 12
# Further than this from an added token, words are as they would be without it.
_CLEARANCE = 2


class ProbedCuts:
    """Cuts in any script, each proved by running the tokenizer's own stages on the text around it.

    The stages that are recognized here look only a few characters to each side, so what they do at
    a place in a window is what they do there in the whole text.
    """

    def __init__(self, reference: Any, part_of: Callable[[str], Any]) -> None:
        normalizers = stages_of(part_of("normalizer"))
        splitters = stages_of(part_of("pre_tokenizer"))
        self._reference = reference
        self._merges = merges = Merges.of(part_of("model"), reference.model)
        self._is_sentencepiece = bool(
            merges and _only_marks_spaces(normalizers, splitters) and merges.keeps_apart(_LEAD)
        )
        self._has_local_words = (
            bool(splitters)
            and all(map(_is_local_normalizer, normalizers))
            and all(map(_is_local_splitter, splitters))
        )
        self._splits_at_marks = any(
            stage["type"] == "Metaspace" and stage.get("split", True) for stage in splitters
        )
        self._drops_spaces = any(stage["type"] in WHITESPACE_SPLITTERS for stage in splitters[:1])
        self._groups_digits = "{1,3}" in str(splitters)
        added = {token["content"] for token in part_of("added_tokens")}
        marked = {token.replace(" ", MARK) for token in added}
        self._added = marked if self._is_sentencepiece else added | {*map(self._normalized, added)}
        self._added.discard("")
        self._reach = max(map(len, self._added), default=0) + 16
        self._window = 2 * self._reach + (merges.reach if merges else 0)

    def find(self, text: str, start: int, stop: int) -> Cut | None:
        """A cut in `[start, stop)`. It tries a few places, so text that has none costs little."""
        if not (self._is_sentencepiece or self._has_local_words):
            return None
        window = self._window
        for at in _places(text, max(start, window), min(stop, len(text) - window)):
            left, right = text[at - window : at], text[at : at + window]
            # Added tokens and word patterns take in runs of whitespace, however long.
            if left[-1].isspace() and (left[-2].isspace() or right[0].isspace()):
                continue
            if self._is_sentencepiece and self._parts_symbols(left, right):
                return Cut(at, _LEAD)
            if self._has_local_words and not left[-1].isspace() and self._parts_words(left, right):
                return Cut(at)
        return None

    def _parts_symbols(self, left: str, right: str) -> bool:
        """SentencePiece's BPE runs over the text itself, with a mark for each space."""
        assert self._merges
        symbols, at = (left + right).replace(" ", MARK), len(left)
        if self._merges.never_joins(symbols, at):
            return not self._is_near_added(symbols, at, _CLEARANCE)
        return (
            not (self._splits_at_marks and MARK in symbols)
            and self._merges.leaves_boundary(symbols, at)
            and not self._is_near_added(symbols, at, self._merges.reach)
        )

    def _parts_words(self, left: str, right: str) -> bool:
        # Runs of combining marks are reordered, and digits are grouped from the first of them.
        if unicodedata.category(right[0]).startswith("M"):
            return False
        raw = left + right
        before, after, both = map(self._normalized, (left, right, raw))
        if before + after != both or min(len(before), len(after)) < self._reach:
            return False
        if before[-1].isspace() and not self._drops_spaces:
            return False
        if self._groups_digits and not (before[-1].isalpha() or after[0] in " \n"):
            return False
        firsts, lasts, words = map(self._words, (before, after, both))
        if firsts and lasts and firsts + lasts == words:
            clearance = _CLEARANCE
        elif (
            self._merges
            and len(firsts) == len(lasts) == 1
            and [firsts[0] + lasts[0]] == words
            and both.split() == [both]
            and self._merges.leaves_boundary(words[0], len(firsts[0]))
        ):
            clearance = self._window
        else:
            return False
        return not (
            self._is_near_added(raw, len(left), clearance)
            or self._is_near_added(both, len(before), clearance)
        )

    def _is_near_added(self, text: str, at: int, clearance: int) -> bool:
        return any(
            token in text[max(0, at - clearance - len(token)) : at + clearance + len(token)]
            for token in self._added
        )

    def _normalized(self, text: str) -> str:
        normalizer = self._reference.normalizer
        return text if normalizer is None else str(normalizer.normalize_str(text))

    def _words(self, text: str) -> list[str]:
        return [word for word, _ in self._reference.pre_tokenizer.pre_tokenize_str(text)]


def _places(text: str, start: int, stop: int) -> Iterator[int]:
    """Before whitespace, then after a word, then anywhere."""
    likely = (islice(pattern.finditer(text, start, stop), _TRIES) for pattern in _LIKELY)
    ends = (found.start() for found in chain.from_iterable(likely))
    return chain(ends, range(start, stop)[:_TRIES])


def _is_local_normalizer(stage: Stage) -> bool:
    if stage["type"] == "Replace":
        return stage["pattern"] in ({"String": " "}, {"Regex": " {2,}"})
    return stage["type"] in {*LOCAL_NORMALIZERS, "Strip"}


def _is_local_splitter(stage: Stage) -> bool:
    local = {*WHITESPACE_SPLITTERS, "ByteLevel", "Metaspace", "Digits", "Punctuation"}
    return stage["type"] in local or splits_by_known_pattern(stage)


def _only_marks_spaces(normalizers: list[Stage], splitters: list[Stage]) -> bool:
    """The ways in which Llama 2, Mistral and Gemma write down the same pipeline."""
    replace = {"type": "Replace", "pattern": {"String": " "}, "content": MARK}
    if replace in normalizers:
        # Gemma goes on to split at spaces, of which none are left.
        return all(
            stage in (replace, {"type": "Prepend", "prepend": MARK}) for stage in normalizers
        ) and all(stage.get("pattern") == {"String": " "} for stage in splitters)
    return not normalizers and [stage.get("replacement") for stage in splitters] == [MARK]
