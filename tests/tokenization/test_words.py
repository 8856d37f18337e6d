"""Encoding each distinct word once gives the ids of `tokenizers`."""

import random
import sys
import unicodedata
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, Tokenizer, models, normalizers
from tokenizers import pre_tokenizers as pre

from lm_datamodules.tokenization import load_tokenizer, words
from lm_datamodules.tokenization.json_tokenizer import _Engine

from support import sentences
from support.tokenizers import backend, small_tokenizer

BITS = [
    *"  \n\t\r\u00a0\x85\x1c\x04\x00aB1.=[中Σ▁´😀\u0301\u0338\u0600\u200d",
    "<s>",
    "fox",
    "a b",
    "[B",
]
awkward_text = st.lists(st.sampled_from(BITS), max_size=30).map("".join)
NFKC, BERT = normalizers.NFKC(), normalizers.BertNormalizer()
T5_SPLIT = pre.Sequence([pre.WhitespaceSplit(), pre.Metaspace()])
FIRST = pre.Sequence([pre.WhitespaceSplit(), pre.Metaspace(prepend_scheme="first")])
# The normalizer, the splitter, an added token, and whether words are encoded once.
PIPELINES = {
    "t5": (NFKC, T5_SPLIT, None, True),
    "bert": (BERT, pre.BertPreTokenizer(), None, True),
    "composing": (normalizers.NFC(), pre.BertPreTokenizer(), None, True),
    "bare": (None, pre.Whitespace(), AddedToken("a b"), True),
    "strips": (NFKC, T5_SPLIT, AddedToken("<s>", lstrip=True, rstrip=True, special=True), True),
    "single": (BERT, pre.BertPreTokenizer(), AddedToken("a", single_word=True, special=True), True),
    "normalized": (BERT, pre.BertPreTokenizer(), AddedToken("b."), True),
    "normalized space": (NFKC, T5_SPLIT, AddedToken("a\u00a0b"), False),
    "first": (NFKC, FIRST, None, False),
    "keeps spaces": (NFKC, pre.Metaspace(), None, False),
    "replaces": (normalizers.Replace("a b", "1"), T5_SPLIT, None, False),
}


def rows(encoded):
    return [encoded.ids[start:stop].tolist() for start, stop in pairwise(encoded.offsets)]


def plainly(original, texts):
    return [one.ids for one in original.encode_batch_fast(texts, add_special_tokens=False)]


@pytest.fixture
def asked(monkeypatch):
    """Every text that reaches `tokenizers`, from engines made for this test alone."""
    texts, encode, engines = [], _Engine.encode_slowly, {}
    monkeypatch.setattr(
        _Engine, "encode_slowly", lambda self, some: texts.extend(some) or encode(self, some)
    )
    monkeypatch.setattr(
        "lm_datamodules.tokenization.json_tokenizer._engine_for",
        lambda *key: engines.setdefault(key, _Engine(*key)),
    )
    return texts


@pytest.fixture
def always_by_word(monkeypatch):
    monkeypatch.setattr(words, "_SMALLEST_BATCH", 0)
    monkeypatch.setattr(words, "_MOST_NEW", 2)


@pytest.mark.parametrize("kind", ["unigram", "wordpiece"])
@pytest.mark.parametrize("pipeline", PIPELINES)
@pytest.mark.parametrize("divided", [False, True])
def test_awkward_text(kind, pipeline, divided, asked, always_by_word):
    normalizer, splitter, token, by_word = PIPELINES[pipeline]
    pieces = sorted({"<unk>", *BITS, *"b≠σ", "▁a", "▁fox", "a.", "a="})
    if kind == "unigram":
        original = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], 0, False))
    else:
        vocab = {piece: id_ for id_, piece in enumerate(pieces + [f"##{one}" for one in pieces])}
        original = Tokenizer(models.WordPiece(vocab, unk_token="<unk>"))
    original.normalizer, original.pre_tokenizer = normalizer, splitter
    original.add_tokens([token] if token else [])
    # New words go many to a text, with this between them, if there is such a token.
    original.add_special_tokens(["[B"] if divided else [])
    ours = load_tokenizer(original)

    @settings(max_examples=25)
    @given(st.lists(awkward_text, max_size=8))
    def check(texts):
        assert rows(ours.encode_batch(texts)) == plainly(original, texts)

    check()
    asked.clear()
    ours.encode_batch(["dög dög", "dög\n"])
    assert "".join(asked).count("dög") == (1 if by_word else 3)


def test_special_tokens_that_are_split_like_text(always_by_word):
    original = small_tokenizer("wordpiece", split_special_tokens=True)
    texts = ["the <unk> fox<s>", "</s> fox"]
    expected = original(texts, add_special_tokens=False)["input_ids"]
    assert rows(load_tokenizer(original).encode_batch(texts)) == expected


def test_text_with_no_repeats_is_encoded_as_it_is(asked):
    ours, texts = load_tokenizer(backend("wordpiece")), [" ".join(map(str, range(10**5, 101_000)))]
    ours.encode_batch([])
    asked.clear()
    ours.encode_batch(texts)
    assert asked == texts


def test_threads_share_a_cache_that_overflows(monkeypatch, asked):
    monkeypatch.setattr(words, "_CACHE_BYTES", 2000)
    monkeypatch.setattr(words, "_WORDS_PER_CALL", 5)
    original = backend("wordpiece")
    ours = load_tokenizer(original)
    batches = [[f"{line} n{at % 9}" for at, line in enumerate(sentences(n))] for n in range(80, 96)]
    with ThreadPoolExecutor(4) as threads:
        found = list(threads.map(ours.encode_batch, batches))
    assert list(map(rows, found)) == [plainly(original, batch) for batch in batches]
    asked.clear()
    ours.encode_batch(batches[0])
    assert asked
    assert not set(asked) & set(batches[0])


@pytest.mark.parametrize("name", ["google-t5/t5-small", "google-bert/bert-base-uncased"])
def test_characters_beside_a_space(shared, name, asked, always_by_word):
    ours = load_tokenizer(name)
    marks = [c for c in map(chr, range(0x3100)) if unicodedata.category(c) in ("Mn", "Cf", "Cc")]
    others = [*"\u0d4e\u0e33\u0eb3\uff9e\uff9f", *map(chr, range(0xE000, sys.maxunicode, 1999))]
    texts = [f"{c} a {c}\u0301 ª{c} {c}\n{c}.{c}" for c in marks + others]
    assert rows(ours.encode_batch(texts)) == list(map(ours.encode, texts))
    assert not set(asked) & set(texts)


@pytest.mark.parametrize("step", [0.25, 0.1], ids=["exact sums", "rounded sums"])
@pytest.mark.parametrize("divided", [False, True])
def test_ties_and_unknown_runs_inside_a_word(step, divided, always_by_word):
    pieces = ["<unk>", "<s>", *"▁ab=.(<>", "▁a", "ab", "==", "===", "..", "{}", "a{"]
    scores = [-step * (7 + at * 5 % 11) for at in range(len(pieces))]
    original = Tokenizer(models.Unigram(list(zip(pieces, scores, strict=True)), 0, False))
    original.pre_tokenizer = T5_SPLIT
    original.add_special_tokens(["<s>"] if divided else [])
    ours = load_tokenizer(original)
    bits = [*"ab=.({}~ ", "=====", "...", "<unk>", "<s>"]
    draw = random.Random(0).choices
    for _ in range(3):
        texts = ["".join(draw(bits, k=30)) for _ in range(300)]
        assert rows(ours.encode_batch(texts)) == plainly(original, texts)


def test_a_unigram_tokenizer_keeps_its_added_tokens():
    original = Tokenizer(models.Unigram([("<unk>", 0.0), ("a", -1.0), ("<s>", 0.0)], 0, False))
    original.normalizer = normalizers.Lowercase()
    original.add_tokens(["Z", AddedToken("y", lstrip=True)])
    original.add_special_tokens(["<x>", "<s>"])
    assert load_tokenizer(original)._engine.reference.to_str() == original.to_str()


def test_a_unigram_model_with_no_unknown_token(always_by_word):
    original = Tokenizer(models.Unigram([("<s>", 0.0), ("a", -1.0), ("▁", -1.0)], None, False))
    original.pre_tokenizer = T5_SPLIT
    original.add_special_tokens(["<s>"])
    texts = ["aa a<s>a"]
    assert rows(load_tokenizer(original).encode_batch(texts)) == plainly(original, texts)
