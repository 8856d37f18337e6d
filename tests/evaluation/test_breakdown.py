"""Bytes and the loss by position, window, document and group, against plain loops."""

import json
import math
import pickle

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

from lm_datamodules import Slice, TextFilesDM, evaluate_perplexity
from lm_datamodules.errors import UserError

pytestmark = pytest.mark.filterwarnings("ignore:.*uniform")

TEXTS = [
    "the cat sat on the mat, and the dog sat on the cat. " * 2 + "end",
    "",
    "naïve café 滚滚长江 🫠 and the mat " * 2 + "é",
    "a dog and a cat and a mat and the end of the text",
]
DOMAINS = ["web", None, 7, "web"]
JOINED = "\n\n".join(TEXTS)
TABLE = torch.randn(512, 512, generator=torch.Generator().manual_seed(0), dtype=torch.float64)


def bigram(ids):
    return TABLE[ids]


def score(tokenizer, text, seq_len=16, **options):
    return evaluate_perplexity(bigram, tokenizer, text, seq_len, **options)["notes"]


@pytest.fixture
def notes(tmp_path):
    rows = ({"text": text, "domain": domain} for text, domain in zip(TEXTS, DOMAINS, strict=True))
    (path := tmp_path / "notes.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def made(kind):
    """A tokenizer that adds BOS and has no token for a whole non-ASCII character."""
    if kind == "byte-level":
        inner = Tokenizer(models.BPE())
        inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        inner.normalizer = normalizers.NFC()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        trainer = trainers.BpeTrainer(
            vocab_size=280, initial_alphabet=alphabet, special_tokens=["<s>"], show_progress=False
        )
        inner.train_from_iterator(TEXTS[:1], trainer)
    else:
        pieces = ["<s>", "<unk>", "▁", *"abcdefghijklmnopqrstuvwxyz,.", "at", "▁c", "▁cat"]
        if kind == "unigram":
            inner = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], 1, False))
            inner.pre_tokenizer = pre_tokenizers.Metaspace()
        else:
            pieces += [f"<0x{byte:02X}>" for byte in range(256)]
            vocab = {piece: id_ for id_, piece in enumerate(pieces)}
            merges = [("a", "t"), ("▁", "c"), ("▁c", "at")]
            inner = Tokenizer(models.BPE(vocab, merges, unk_token="<unk>", byte_fallback=True))
            inner.normalizer = normalizers.Sequence(
                [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
            )
    inner.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    return PreTrainedTokenizerFast(tokenizer_object=inner, bos_token="<s>")


@pytest.mark.parametrize("bos", [False, True])
@pytest.mark.parametrize("stride", [None, 5, 16])
def test_every_breakdown_equals_a_plain_loop(notes, stride, bos):
    ids, room = list(JOINED.encode()), 16 - bos
    rows = [
        row - (not text) for row, text in enumerate(TEXTS) for _ in range(len(text.encode()) + 2)
    ]
    targets, done = [], 0
    for window, start in enumerate(range(0, len(ids), min(stride or 16, room))):
        seen = [256] * bos + ids[start : start + room]
        if done == len(ids) or (stride is None and len(seen) < 16):
            break
        for position in range(len(seen) - 1):
            if (at := start + position + 1 - bos) >= done:
                loss = -TABLE[seen[position]].log_softmax(0)[ids[at]].item()
                targets.append((window, position, rows[at], loss))
        done = min(start + room, len(ids))
    windows, positions, owners, losses = map(np.array, zip(*targets, strict=True))

    text = Slice("notes", path=notes, group_by="domain")
    result = score("byte", text, stride=stride, start_with_bos=bos, batch_size=3)
    result = pickle.loads(pickle.dumps(result))
    assert result.bits_per_byte == pytest.approx(losses.mean() / math.log(2), abs=1e-5)
    expected = [losses[positions == position].mean() for position in range(15)]
    assert result.loss_by_position[:15] == pytest.approx(expected, abs=1e-5)
    for found, keys in ((result.by_window, windows), (result.by_document, owners)):
        assert [one.index for one in found] == np.unique(keys).tolist()
        for one in found:
            assert one.tokens == (keys == one.index).sum()
            assert one.loss == pytest.approx(losses[keys == one.index].mean(), abs=1e-5)
    assert result.by_window[0].text == "<|endoftext|>" * bos + JOINED[:room]
    assert [one.text for one in result.by_document] == [text for text in TEXTS if text]
    assert list(result.by_group) == ["web", "7"]
    web, mean = result.by_group["web"], losses[owners != 2].mean()
    assert (web.loss, math.log(web.perplexity), web.bits_per_byte, web.tokens) == pytest.approx(
        (mean, mean, mean / math.log(2), (owners != 2).sum()), abs=1e-5
    )


def size_of(score):
    return score.loss * score.tokens / score.bits_per_byte / math.log(2)


@pytest.mark.parametrize("kind", ["byte-level", "fallback", "unigram"])
def test_all_bytes_are_counted_once(notes, kind):
    result = score(made(kind), Slice("notes", path=notes, group_by="domain"), stride=8)
    assert size_of(result) == pytest.approx(len(JOINED.encode()))
    if kind != "unigram":
        assert size_of(result.by_group["7"]) == pytest.approx(len(TEXTS[2].encode()) + 2)


@pytest.mark.parametrize(("kind", "size"), [("byte-level", 7), ("fallback", 6)])
def test_a_window_may_end_inside_a_character(kind, size):
    result = score(made(kind), Slice("notes", text="滚滚长江东逝水"), 8, max_windows=1)
    assert size_of(result) == pytest.approx(size)


def test_bytes_are_those_before_normalizing():
    text = "the cafe\u0301 and the cat sat on the mat"
    result = score(made("byte-level"), Slice("notes", text=text), stride=8)
    assert size_of(result) == pytest.approx(len(text.encode()))


def test_a_splits_markers_have_no_bytes(notes):
    data = TextFilesDM(notes, val_path=notes, tokenizer="byte", seq_len=16)
    result = score("byte", Slice("notes", data=data, split="val"), stride=8)
    texts = [one.text.replace("<|endoftext|>", "") for one in result.by_document]
    assert texts == [text for text in TEXTS if text]
    skipped = not result.by_window[0].text.startswith("<|")
    assert size_of(result) == pytest.approx(len("".join(TEXTS).encode()) - skipped)


def test_a_wrong_group_column_is_named(notes):
    with pytest.raises(UserError, match=r'notes.jsonl, line 1: .*"topic".*"domain"'):
        score("byte", Slice("notes", path=notes, group_by="topic"))
    with pytest.raises(UserError, match="path="):
        Slice("notes", text="a", group_by="topic")
