import gzip
import json
import random
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from huggingface_hub import constants
from hypothesis import given
from hypothesis import strategies as st

from lm_datamodules import (
    PerplexityCallback,
    Slice,
    TextFilesDM,
    calibration_samples,
    evaluate_perplexity,
    load_slice,
)
from lm_datamodules.errors import UserError
from lm_datamodules.evaluation.slices import SLICES
from lm_datamodules.evaluation.windows import Windows

from support import digest, sentences, write_jsonl
from support.tokenizers import small_tokenizer

TABLE = torch.randn(430, 430, generator=torch.Generator().manual_seed(0), dtype=torch.float64)


def model(ids):
    """Causal, and sensitive to every token of its context."""
    return TABLE[ids].cumsum(1) / 4


def losses(ids):
    ids = torch.tensor(ids)
    return -model(ids[None, :-1])[0].log_softmax(1).gather(1, ids[1:, None])[:, 0]


def whole_windows(ids, seq_len):
    return [ids[at : at + seq_len] for at in range(0, len(ids) - seq_len + 1, seq_len)]


def wikitext_copy(folder, rows, column="text"):
    pq.write_table(pa.table({column: rows}), folder / "test.parquet")
    files = "[{split: test, path: test.parquet}]"
    config = f"configs: [{{config_name: wikitext-2-raw-v1, data_files: {files}}}]"
    (folder / "README.md").write_text(f"---\n{config}\n---\n")
    return folder


@given(st.integers(2, 30), st.integers(2, 8), st.integers(1, 8))
def test_a_stride_scores_what_the_guide_does(count, seq_len, stride):
    stride = min(stride, seq_len)
    wanted, done = [], 0
    for start in range(0, count, stride):
        stop = min(start + seq_len, count)
        wanted += [(start, target) for target in range(max(done, start + 1), stop)]
        if (done := stop) == count:
            break
    windows = Windows.sliding(np.arange(count), seq_len, stride)
    inputs, targets = windows.batch(np.arange(len(windows)))
    assert [
        (i[0], t) for i, row in zip(inputs, targets, strict=True) for t in row if t >= 0
    ] == wanted
    with_bos = Windows.sliding(np.arange(count), seq_len, stride, bos=99)
    inputs, targets = with_bos.batch(np.arange(len(with_bos)))
    assert targets[targets >= 0].tolist() == list(range(count))
    assert (inputs[:, 0] == 99).all()


def test_gptq_c4_draws_as_gptq_does_with_bos_and_blank_rows(tmp_path):
    tokenizer, rows = small_tokenizer("llama3"), ["", " ", *sentences(30), "", *sentences(9, 1)]
    (tmp_path / "en").mkdir()
    lines = "".join(json.dumps({"text": row}) + "\n" for row in rows).encode()
    for name in ("validation.00000-of-00008", "train.00000-of-01024"):
        (tmp_path / f"en/c4-{name}.json.gz").write_bytes(gzip.compress(lines))

    def drawn(count, seed):
        rng, found = random.Random(seed), []
        while len(found) < count:
            if len(ids := tokenizer.encode(rows[rng.randint(0, len(rows) - 1)])) > 8:
                start = rng.randint(0, len(ids) - 9)
                found.append(ids[start : start + 8])
        return found

    wanted = drawn(256, 0), drawn(20, 3)
    before = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    assert load_slice(Slice("gptq-c4", repo=tmp_path), tokenizer, 8).tolist() == wanted[0]
    assert calibration_samples(tokenizer, "gptq-c4", 20, 8, 3, repo=tmp_path).tolist() == wanted[1]
    after = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    assert after == before
    with pytest.raises(UserError, match="its longest has"):
        load_slice(Slice("gptq-c4", repo=tmp_path), tokenizer)


def test_llamacpp_overwrites_with_bos_and_reads_special_names_as_text(tmp_path):
    rows = [f" {line} <unk> </s>\n" if n % 3 else "" for n, line in enumerate(sentences(12))]
    tokenizer = small_tokenizer("llama3")
    ids = tokenizer.encode("".join(row or " \n" for row in rows)[:-1], split_special_tokens=True)
    chunks = [[tokenizer.bos_token_id, *chunk[1:]] for chunk in whole_windows(ids, 10)]
    copy = Slice("llamacpp-wikitext", repo=wikitext_copy(tmp_path, rows))
    [result] = evaluate_perplexity(model, tokenizer, copy, 10).values()
    assert (result.digest, result.tokens) == (digest(chunks), 4 * len(chunks))
    assert result.loss == pytest.approx(torch.cat([losses(c)[5:] for c in chunks]).mean().item())
    with pytest.raises(UserError, match="too few for two windows"):
        evaluate_perplexity(model, tokenizer, copy, len(ids) - 1)


def test_harness_scores_a_second_bos_and_counts_the_raw_page(tmp_path):
    pages = {
        " = = a = = \n the fox 's 1 @,@ 000 ( café ) . \n": " == a ==\nthe fox's 1,000 (café).\n"
    }
    pages["dog"] = "dog"
    tokenizer, total = small_tokenizer("llama3"), 0
    for page in pages.values():
        ids = [tokenizer.bos_token_id, *tokenizer.encode(page)]
        for done in range(0, len(ids) - 1, 6):
            last = min(done + 6, len(ids) - 1)
            total += losses(ids[max(last - 6, 0) : last + 1])[done - last :].sum().item()
    copy = Slice("harness-wikitext", repo=wikitext_copy(tmp_path, list(pages), "page"))
    [result] = evaluate_perplexity(model, tokenizer, copy, 6, batch_size=3).values()
    assert result.word_perplexity == pytest.approx(np.exp(total / 18))
    assert result.bits_per_byte == pytest.approx(total / len("".join(pages).encode()) / np.log(2))


def test_published_protocols_ignore_start_with_bos(tmp_path, caplog):
    copy = Slice("gptq-wikitext2", repo=wikitext_copy(tmp_path, sentences(5)))
    asked = evaluate_perplexity(model, "byte", copy, 8, start_with_bos=True)
    assert asked == evaluate_perplexity(model, "byte", copy, 8)
    assert "stays as published" in caplog.text


@pytest.mark.parametrize("name", ["harness-wikitext", "llamacpp-wikitext"])
def test_load_slice_refuses_what_a_tensor_cannot_express(name):
    with pytest.raises(UserError, match="cannot express.*evaluate_perplexity"):
        load_slice(name, "byte")


def test_own_text_and_files(tmp_path):
    tokenizer, path = small_tokenizer("llama3"), tmp_path / "notes.jsonl"
    for texts in (sentences(20), sentences(25, seed=1)):
        wanted = whole_windows(tokenizer.encode("\n\n".join(texts)), 8)
        for source in ({"text": texts}, {"text": "\n\n".join(texts)}, {"path": path}):
            write_jsonl(path, texts)
            assert load_slice(Slice("notes", **source), tokenizer, 8).tolist() == wanted


def test_a_split_keeps_its_tokens_and_needs_the_same_tokenizer(text_file):
    data = TextFilesDM(text_file, tokenizer="byte", seq_len=8)
    held = Slice("held", data=data, split="val")
    assert load_slice(held, "byte", 8).tolist() == [
        r["input_ids"].tolist() for r in data.val_dataset
    ]
    with pytest.raises(UserError, match="uses the tokenizer byte"):
        load_slice(held, small_tokenizer(), 8)


def test_a_short_slice_says_so(hub, caplog):
    assert len(load_slice("c4", "byte")) == 100
    assert "has text for only" not in caplog.text
    rows = load_slice("c4", "byte", 100_000)
    assert f"only {len(rows)} whole windows of 100,000 tokens, not 100" in caplog.text


def test_preparing_downloads_only_what_is_needed_and_then_works_offline(hub, cache):
    PerplexityCallback(list(SLICES), tokenizer="byte").prepare(None)
    names = sorted({name.rpartition("/")[2].split("-of-")[0] for name in hub.downloads()})
    assert names == [
        "c4-validation.00000",
        "test-00000",
        "train-00000",
        "validation-00000",
        "wikitext-2-raw-v1-test.parquet",
    ]
    hub.stop()
    for folder in Path(constants.HF_HUB_CACHE).glob("datasets--*"):
        shutil.rmtree(folder)
    for seq_len in (24, 100):
        assert list(evaluate_perplexity(model, "byte", list(SLICES), seq_len, 1)) == list(SLICES)
