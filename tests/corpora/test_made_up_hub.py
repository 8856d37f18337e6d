"""Each corpus, slice and calibration set gives the text that was put in its repository."""

import random

import pytest
import torch

import lm_datamodules
from lm_datamodules import (
    BabyLMDM,
    BookCorpusDM,
    HubCorpus,
    HubDataModule,
    Packed,
    PerplexityCallback,
    PerplexityResult,
    PerplexityResults,
    WikiTextDM,
    calibration_samples,
    load_slice,
)

from support import made_up, quiet_trainer
from support.made_up import documents
from support.training import Recorder

BYTES = {"tokenizer": "byte", "chunking": Packed(keep_tail=True)}
REDPAJAMA = "liang2kl/RedPajama-Data-1T-Sample-Backup"

pytestmark = pytest.mark.usefixtures("hub")


def texts_in(data, split):
    rows = getattr(data, f"{split}_dataset")
    ids = torch.cat([row["input_ids"][row["attention_mask"] == 1] for row in rows])
    return data.decode(ids).split("<|endoftext|>")[:-1]


def wiki_rows(split):
    return ["", *(row for rows in made_up.articles("wikitext-2-raw-v1", split) for row in rows)]


@pytest.mark.parametrize(
    ("name", "repo"),
    [
        ("C4DM", "allenai/c4"),
        ("PG19DM", "emozilla/pg19"),
        ("TinyStoriesDM", "roneneldan/TinyStories"),
    ],
)
def test_published_splits(name, repo):
    data = getattr(lm_datamodules, name)(**BYTES)
    assert texts_in(data, "train") == documents(repo, "train")
    assert texts_in(data, "val") == documents(repo, "validation")


@pytest.mark.parametrize(
    ("name", "repo"),
    [
        ("OpenWebTextDM", "Skylion007/openwebtext"),
        ("FineWebEduDM", "HuggingFaceFW/fineweb-edu"),
        ("RedPajamaDM", REDPAJAMA),
    ],
)
def test_held_out_splits(name, repo):
    data = getattr(lm_datamodules, name)(**BYTES)
    train, val = texts_in(data, "train"), texts_in(data, "val")
    assert val
    assert sorted(train + val) == sorted(documents(repo, "train"))


def test_articles_passages_and_whole_files():
    articles = made_up.articles("wikitext-103-v1", "test")
    assert texts_in(WikiTextDM("wikitext-103-v1", **BYTES), "test") == [*map("".join, articles)]
    lines = made_up.book_lines(1) + made_up.book_lines(2)
    passages = [" ".join(lines[start : start + 64]) for start in range(0, len(lines), 64)]
    assert texts_in(BookCorpusDM(split=(1, 0), **BYTES), "train") == passages
    childes = BabyLMDM(use_only="childes", **BYTES)
    assert texts_in(childes, "val") == [made_up.baby_text("childes", "dev")]


def test_a_hub_corpus_of_ones_own():
    class Pages(HubDataModule):
        corpus = HubCorpus(
            "EleutherAI/wikitext_document_level", "wikitext-2-v1", {"train": "test"}, "page"
        )

    pages = made_up.articles("wikitext-2-v1", "test")
    assert texts_in(Pages(split=(1, 0), **BYTES), "train") == [*map("".join, pages)]


@pytest.mark.parametrize(
    ("name", "text", "windows"),
    [
        ("wikitext", "\n\n".join(wiki_rows("test")), None),
        ("gptq-wikitext2", "\n\n".join(wiki_rows("test")), None),
        ("c4", " ".join(documents("NeelNanda/c4-10k", "train")), 100),
        ("pg19", " ".join(documents("emozilla/pg19", "validation")), 100),
        ("gptq-c4-new", " ".join(documents("allenai/c4", "validation")), 256),
    ],
    ids=lambda value: str(value)[:14].strip(),
)
def test_named_slices(name, text, windows):
    size = (windows or len(text.encode()) // 32) * 32
    assert bytes(load_slice(name, "byte", 32).flatten().tolist()) == text.encode()[:size]


def test_calibration_samples():
    def drawn(source):
        return [bytes(row) for row in calibration_samples("byte", source, 4, 24, seed=3).tolist()]

    text, draw = "\n\n".join(wiki_rows("train")).encode(), random.Random(3).randint
    starts = [draw(0, len(text) - 25) for _ in range(4)]
    assert drawn("gptq-wikitext2") == [text[start : start + 24] for start in starts]
    first_file = "\0".join(documents("allenai/c4", "train")[:500]).encode()
    assert [row in first_file for row in drawn("gptq-c4")] == [True] * 4
    pieces = b"".join(drawn("redpajama")).split(b"\n\n")
    known = [document.encode() for document in documents(REDPAJAMA, "train")]
    assert all(any(document.startswith(piece) for document in known) for piece in pieces)


def test_the_callback_scores_its_default_slices():
    def uniform(module, ids):
        return torch.zeros(*ids.shape, 300)

    callback = PerplexityCallback(seq_len=16, max_windows=2, logits_fn=uniform)
    trainer = quiet_trainer(callbacks=[callback], limit_val_batches=1)
    trainer.validate(Recorder(len), WikiTextDM(tokenizer="byte", seq_len=16), verbose=False)
    assert isinstance(callback.results, PerplexityResults)
    for name in ("wikitext", "c4", "pg19"):
        assert isinstance(callback.results[name], PerplexityResult)
        assert trainer.callback_metrics[f"perplexity/{name}"].item() == pytest.approx(300, 1e-4)
