"""SentencePiece BPE gets the ids of `tokenizers`, and gets them from the fast encoder."""

import json
from itertools import pairwise, product

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers

from lm_datamodules.tokenization.fast import FastEncoder
from lm_datamodules.tokenization.json_tokenizer import JsonTokenizer

BYTES = [f"<0x{byte:02X}>" for byte in range(256)]
CHARACTERS = [*"▁abé語\n<>/sunkx0123456789ABCDEF"]
MERGES = [("▁", "▁"), ("▁", "a"), ("a", "b"), ("▁a", "b"), ("b", "▁"), ("▁▁", "▁"), ("é", "語")]
ODD_TOKENS = [
    AddedToken("<l>", lstrip=True, normalized=False),
    AddedToken("<r>", rstrip=True, normalized=False),
    AddedToken("ba", single_word=True, normalized=False),
    AddedToken("x<", normalized=True),
    AddedToken("▁<p>", normalized=False),
    AddedToken("x x", normalized=False),
]
PIECES = [*"  ▁▁aabbxé語\n\t\0?ü🫠", "<s>", "</s>", "<s>a", "<unk>", "<0x41>", "<l>", "<r>", "<p>"]
PIPELINES = [*product(["first", "always", "never"], [False, True]), "llama", "gemma"]
TEXTS = st.lists(st.lists(st.sampled_from(PIECES), max_size=9).map("".join), max_size=12)


def build(pipeline=("first", False), merges=MERGES, extra=BYTES, added=(), **options):
    tokens = dict.fromkeys(["<unk>", "<s>", "</s>", *extra, *CHARACTERS, *map("".join, merges)])
    options = {"unk_token": "<unk>", "byte_fallback": True, "fuse_unk": True} | options
    tokenizer = Tokenizer(models.BPE({t: i for i, t in enumerate(tokens)}, merges, **options))
    mark_spaces = normalizers.Replace(" ", "▁")
    if pipeline == "llama":
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), mark_spaces])
    elif pipeline == "gemma":
        tokenizer.normalizer = mark_spaces
        tokenizer.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_previous")
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace("▁", *pipeline)
    tokenizer.add_special_tokens(["<unk>", "<s>", "</s>"])
    tokenizer.add_tokens([AddedToken("<s>a", normalized=False), *added])
    return tokenizer


def rows(encoded):
    return [encoded.ids[start:stop].tolist() for start, stop in pairwise(encoded.offsets)]


def expected_rows(tokenizer, texts):
    return [each.ids for each in tokenizer.encode_batch_fast(texts, add_special_tokens=False)]


@st.composite
def random_merges(draw):
    tokens, merges = [*"▁abé語\n"], []
    for _ in range(draw(st.integers(0, 12))):
        merges.append((draw(st.sampled_from(tokens)), draw(st.sampled_from(tokens))))
        tokens.append("".join(merges[-1]))
    return draw(st.permutations(list(dict.fromkeys(merges))))


@pytest.mark.parametrize("pipeline", PIPELINES, ids=str)
def test_every_short_text_and_a_slice_of_unicode_go_the_fast_way(pipeline):
    tokenizer = build(pipeline)
    texts = list(map("".join, product(["", *sorted(set(PIECES))], repeat=3)))
    points = [*range(0x300), *range(0x300, 0xD800, 97), *range(0xE000, 0x110000, 997)]
    texts += [f"{c}a{c} {c}{c}" for c in map(chr, points)]
    fast = FastEncoder.load(tokenizer.to_str(), False)
    assert rows(fast.encode_batch(texts)) == expected_rows(tokenizer, texts)


@settings(max_examples=120, deadline=None, derandomize=True)
@given(
    pipeline=st.sampled_from(PIPELINES),
    merges=random_merges(),
    extra=st.sampled_from([BYTES, BYTES[:128], []]),
    added=st.lists(st.sampled_from(ODD_TOKENS), max_size=2),
    unk_token=st.sampled_from(["<unk>", None]),
    flags=st.tuples(st.booleans(), st.booleans(), st.booleans()),
    texts=TEXTS,
)
def test_any_tokenizer_gives_the_same_ids(pipeline, merges, extra, added, unk_token, flags, texts):
    byte_fallback, fuse_unk, split_special_tokens = flags
    options = {"byte_fallback": byte_fallback, "fuse_unk": fuse_unk}
    options |= {"unk_token": unk_token}
    tokenizer = build(pipeline, merges, extra, added, **options)
    tokenizer.encode_special_tokens = split_special_tokens
    ours = JsonTokenizer("small", tokenizer.to_str(), split_special_tokens)
    assert rows(ours.encode_batch(texts)) == expected_rows(tokenizer, texts)


@pytest.mark.parametrize("pipeline", [("first", False), "llama", "gemma"], ids=str)
@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"extra": [*BYTES, "üü"]}, "a\nüü"),
        ({"extra": [*BYTES, "xk"], "ignore_merges": True}, "a\nxk"),
        ({"merges": [("<0x3F>", "<0x3F>")]}, "a??"),
        ({"extra": []}, "a???b"),
        ({"extra": [], "unk_token": None}, "a?b"),
    ],
    ids=["unmergeable", "ignore_merges", "merged bytes", "fused unknowns", "dropped unknowns"],
)
def test_what_fastokens_gets_wrong_is_not_left_to_the_probes(pipeline, options, text):
    tokenizer = build(pipeline, **options)
    fast = FastEncoder.load(tokenizer.to_str(), False)
    assert fast is None or fast.encode_batch([text]) is None
    ours = JsonTokenizer("small", tokenizer.to_str(), False)
    assert rows(ours.encode_batch([text])) == expected_rows(tokenizer, [text])


def test_metaspace_after_a_normalizer_is_left_to_tokenizers():
    spec = json.loads(build().to_str()) | {"normalizer": {"type": "Lowercase"}}
    assert FastEncoder.load(json.dumps(spec), False) is None
