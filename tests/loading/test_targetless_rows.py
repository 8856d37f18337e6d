from itertools import islice

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import cross_entropy

from lm_datamodules import BestFit, Packed, PerDocument, TextFilesDM, TokenFilesDM

from support import write_jsonl

CHUNKINGS = [
    BestFit(),
    BestFit(isolate_documents=False),
    Packed(keep_tail=True),
    PerDocument(),
]


def rows_of(dataset):
    """Each row's inputs, and whether it has anything to predict."""
    pairs = (
        (row["input_ids"], row["labels"][1:]) if isinstance(row, dict) else row[:2]
        for row in dataset
    )
    return [(ids.tolist(), bool((labels >= 0).any())) for ids, labels in pairs]


def test_they_are_left_out_and_counted(tmp_path):
    @given(
        st.lists(st.sampled_from([1, 2, 4, 5, 6, 9, 11]), min_size=2, max_size=12),
        st.sampled_from(CHUNKINGS),
        st.sampled_from(["hf", "xy"]),
    )
    def check(lengths, chunking, batch_format):
        texts = [chr(97 + number) * length for number, length in enumerate(lengths)]
        options = {"tokenizer": "byte", "seq_len": 4, "add_eos": False, "split": (1, 0)}
        options |= {"chunking": chunking, "batch_format": batch_format}
        kept = TextFilesDM(write_jsonl(tmp_path / "a.jsonl", texts), **options).train_dataset
        assert all(has_target for _, has_target in rows_of(kept))
        lacking = kept.by_source[""].rows.count - len(kept)
        assert (f"; {lacking} row" in kept.summary()) == bool(lacking)

    check()


def test_no_pass_has_one_so_no_loss_is_nan(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", ["abcd", "efgh", "ijkl"])
    options = {"tokenizer": "byte", "seq_len": 4, "batch_size": 1, "split": (1, 0)}
    data = TextFilesDM(path, chunking=BestFit(), **options)
    batches = list(islice(data.iter_batches(), 9))
    seen = [data.decode(batch["input_ids"][0]) for batch in batches]
    assert sorted(seen) == sorted(["abcd", "efgh", "ijkl"] * 3)
    for batch in batches:
        assert cross_entropy(torch.zeros(3, 257), batch["labels"][0, 1:]).isfinite()


def test_rows_that_a_mask_empties(tmp_path):
    np.arange(16, dtype="<u2").tofile(tmp_path / "a.ds")
    np.array([1, 1, 1, 1, 1, 0, 0, 0, 0, 0, 0, 1, 0, 0, 0, 0], "u1").tofile(tmp_path / "a.ds.loss")
    options = {"dtype": "uint16", "seq_len": 4, "split": (1, 0)}
    rows = TokenFilesDM(tmp_path / "a.ds", **options).train_dataset
    assert [row["input_ids"][0].item() for row in rows] == [0, 8]


@pytest.mark.parametrize("batch_format", ["hf", "xy"])
def test_a_documents_own_bos_serves_its_row(tmp_path, batch_format):
    texts = ["abc", "de", "fghijkl", "m", "nopq", "rstuvwxyz", "0", "123"]
    options = {"tokenizer": "byte", "seq_len": 5, "add_bos": True, "add_eos": False}
    chunking = Packed(start_with_bos=True, keep_tail=True)
    path = write_jsonl(tmp_path / "a.jsonl", texts)
    data = TextFilesDM(path, chunking=chunking, batch_format=batch_format, split=(1, 0), **options)
    stream, rows = "".join(f"^{text}" for text in texts), []
    for start in range(0, len(stream) - (batch_format == "xy"), 4):
        rows.append("^" + stream[start : start + 4 + (batch_format == "xy")].removeprefix("^"))
    labels = (row["labels"][1:] if batch_format == "hf" else row[1] for row in data.train_dataset)
    assert ["^" + data.decode(one).replace("<|endoftext|>", "^") for one in labels] == rows
