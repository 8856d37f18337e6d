import warnings

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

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


def test_they_are_counted_and_left_out_on_request(tmp_path):
    @given(
        st.lists(st.sampled_from([1, 2, 4, 5, 6, 9, 11]), min_size=2, max_size=12),
        st.sampled_from(CHUNKINGS),
        st.sampled_from(["hf", "xy"]),
    )
    def check(lengths, chunking, batch_format):
        texts = [chr(97 + number) * length for number, length in enumerate(lengths)]
        options = {"tokenizer": "byte", "seq_len": 4, "add_eos": False, "split": (1, 0)}
        options |= {"chunking": chunking, "batch_format": batch_format}
        path = write_jsonl(tmp_path / "a.jsonl", texts)
        everything = TextFilesDM(path, **options).train_dataset
        kept = TextFilesDM(path, drop_targetless_rows=True, **options).train_dataset
        rows = rows_of(everything)
        assert rows_of(kept) == [row for row in rows if row[1]]
        lacking = len(rows) - len(kept)
        assert ("with no target" in everything.summary()) == bool(lacking)
        assert not lacking or f"; {lacking} row" in everything.summary()

    check()


def test_a_batch_of_them_warns_and_later_passes_leave_them_out_too(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", ["abcd", "efgh", "ijkl"])
    options = {"tokenizer": "byte", "seq_len": 4, "batch_size": 1, "split": (1, 0)}
    with pytest.warns(UserWarning, match="NaN.*drop_targetless_rows=True"):
        list(TextFilesDM(path, chunking=BestFit(), **options).train_dataloader())
    data = TextFilesDM(path, chunking=BestFit(), drop_targetless_rows=True, **options)
    batches = data.iter_batches()
    with warnings.catch_warnings(action="error"):
        seen = [data.decode(next(batches)["input_ids"][0]) for _ in range(9)]
    assert sorted(seen) == sorted(["abcd", "efgh", "ijkl"] * 3)


def test_rows_that_a_mask_empties(tmp_path):
    np.arange(16, dtype="<u2").tofile(tmp_path / "a.ds")
    np.array([1, 1, 1, 1, 1, 0, 0, 0, 0, 0, 0, 1, 0, 0, 0, 0], "u1").tofile(tmp_path / "a.ds.loss")
    options = {"dtype": "uint16", "seq_len": 4, "split": (1, 0), "drop_targetless_rows": True}
    rows = TokenFilesDM(tmp_path / "a.ds", **options).train_dataset
    assert [row["input_ids"][0].item() for row in rows] == [0, 8]


def test_a_second_bos_is_pointed_out(text_file):
    options = {"tokenizer": "byte", "seq_len": 8, "chunking": Packed(start_with_bos=True)}
    with pytest.warns(UserWarning, match="gives two.*add_bos=False"):
        TextFilesDM(text_file, add_bos=True, **options).setup()
    with warnings.catch_warnings(action="error"):
        TextFilesDM(text_file, **options).setup()
