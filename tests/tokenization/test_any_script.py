"""Text with no ASCII words is cut too, and what cannot be cut is held to a limit."""

import json
import random
from functools import cache

import pytest
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers, trainers

from lm_datamodules import Packed, TextFilesDM
from lm_datamodules.errors import UserError
from lm_datamodules.tokenization import load_tokenizer
from lm_datamodules.tokenization.base import Resumed
from lm_datamodules.tokens import encoder

from support import stream_of, write_jsonl
from support.tokenizers import FAMILIES, backend

SCRIPTS = {
    "russian": ["да ", "нет, ", "ёлка ", "Мир.\n", "и ", "ли"],
    "chinese": [*"中文天下大势分久必合" * 3, "，", "。\n"],
    "bases": "ACGT",
}
AWKWARD = [*" \n\t\u00a0\x1c\x04\u200b▁яЖ1٣.。中😀'!\u0301\u0600ﬁ", "  ", "'s", "<s>", "да", "ACGT"]
SENTENCEPIECE = ["metaspace", "prepend", "gemma"]


def text_of(bits, count, seed=0):
    return "".join(random.Random(seed).choices(bits, k=count))


@cache
def tokenizer_of(family):
    """These four have merges in every script, so that a careless cut changes their ids."""
    if family not in ("bytes", *SENTENCEPIECE):
        return backend(family)
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>", fuse_unk=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    alphabet = []
    if family == "bytes":
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=500, special_tokens=["<unk>"], initial_alphabet=alphabet, show_progress=False
    )
    lines = [text_of(bits, 60, seed) for bits in SCRIPTS.values() for seed in range(60)]
    tokenizer.train_from_iterator(lines, trainer)
    marks = normalizers.Replace(" ", "▁")
    if family == "prepend":
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), marks])
        tokenizer.pre_tokenizer = None
    if family == "gemma":
        tokenizer.normalizer = marks
        tokenizer.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_previous")
        spec = json.loads(tokenizer.to_str())
        vocab = spec["model"]["vocab"]
        vocab |= {f"<0x{byte:02X}>": len(vocab) + byte for byte in range(256)}
        spec["model"]["byte_fallback"] = True
        tokenizer = Tokenizer.from_str(json.dumps(spec))
    tokenizer.add_tokens([AddedToken("<s>", lstrip=True, rstrip=True)])
    return tokenizer


def plainly(tokenizer, text):
    return tokenizer.encode(text, add_special_tokens=False).ids


def stored(path, tokenizer):
    options = {"split": (1, 0), "add_bos": False, "add_eos": False, "seq_len": 4096}
    chunking = Packed(keep_tail=True)
    return stream_of(TextFilesDM(path, tokenizer=tokenizer, chunking=chunking, **options))


@pytest.fixture
def small_limit(monkeypatch):
    monkeypatch.setattr(encoder, "PIECE_SIZE", 500)
    monkeypatch.setattr(encoder, "MAX_UNCUT_BYTES", 8000)


@pytest.mark.usefixtures("small_limit")
@pytest.mark.parametrize(
    ("family", "script"),
    [
        *((family, script) for family in ("bytes", *SENTENCEPIECE) for script in SCRIPTS),
        *(("llama3", script) for script in SCRIPTS),
        *((family, script) for family in ("unigram", "wordpiece") for script in [*SCRIPTS][:2]),
    ],
)
def test_text_longer_than_the_limit_is_cut_and_keeps_its_ids(tmp_path, family, script):
    text, tokenizer = text_of(SCRIPTS[script], 30_000), tokenizer_of(family)
    assert stored(write_jsonl(tmp_path / "a.jsonl", [text]), tokenizer) == plainly(tokenizer, text)


@pytest.mark.parametrize("family", [*FAMILIES, "bytes", *SENTENCEPIECE])
def test_every_cut_of_awkward_text(family):
    original = tokenizer_of(family)
    ours = load_tokenizer(original)
    text = text_of(AWKWARD, 1200) + text_of("AAAC", 900)
    whole = plainly(original, text)
    cuts = [cut for at in range(0, len(text), 3) if (cut := ours.find_cut(text, at, at + 1))]
    assert cuts
    for at, lead in cuts:
        rest = Resumed(lead + text[at:]) if lead else text[at:]
        assert ours.encode_batch([text[:at], rest]).ids.tolist() == whole, text[at - 9 : at + 9]


@pytest.mark.usefixtures("small_limit")
@pytest.mark.parametrize("family", ["unigram", "wordpiece"])
def test_a_word_that_cannot_be_cut_is_refused_past_the_limit(tmp_path, family):
    tokenizer, word = tokenizer_of(family), text_of("ACGT", 7900)
    text = f"{word} {word} {word}"
    assert stored(write_jsonl(tmp_path / "a.jsonl", [text]), tokenizer) == plainly(tokenizer, text)
    with pytest.raises(UserError, match=f"{word[:30]}.* no place where .* shorter rows"):
        stored(write_jsonl(tmp_path / "b.jsonl", [word * 3]), tokenizer)


@pytest.mark.usefixtures("small_limit")
def test_the_refusal_names_the_file(tmp_path):
    text = "ACGT" * 2**19
    write_jsonl(tmp_path / "a.jsonl", ["fox"])
    write_jsonl(tmp_path / "b.jsonl", ["dog", text])
    (tmp_path / "c.txt").write_text(text)
    for name in ("b.jsonl", "c.txt"):
        with pytest.raises(UserError, match=f"{name}: the text from 'ACGT"):
            stored([tmp_path / "a.jsonl", tmp_path / name], tokenizer_of("wordpiece"))
