"""Names and edits that must not put the wrong tokens in a split or a row."""

import numpy as np
import pytest

from lm_datamodules import PerDocument, TextFilesDM, TokenFilesDM


def test_a_folder_outranks_words_in_the_names_beneath_it(tmp_path):
    names = ["train/dev_to_0.npy", "train/unit-test_0.npy", "val/pile_train_0.npy"]
    for id_, name in enumerate(names):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        np.save(tmp_path / name, np.full(4, id_, np.uint16))
    for paths in ({"path": tmp_path}, {"path": tmp_path / "train", "val_path": tmp_path / "val"}):
        data = TokenFilesDM(**paths, seq_len=4)
        assert [row["input_ids"][0] for row in data.train_dataset] == [0, 1]
        assert [row["input_ids"][0] for row in data.val_dataset] == [2]


def test_any_edit_of_an_index_gets_a_new_plan(tmp_path):
    ends = np.arange(1, 400_001, dtype="<u8") * 4
    np.zeros(ends[-1], "<u2").tofile(tmp_path / "a.ds")
    for length in (4, 6):
        ends[1000] = 4000 + length
        ends.tofile(tmp_path / "a.ds.index")
        data = TokenFilesDM(tmp_path, chunking=PerDocument(), split=(1, 0))
        assert len(data.train_dataset[1000]["input_ids"]) == length


def test_text_files_that_look_like_rows(tmp_path):
    (tmp_path / "train.txt").write_text('{"body": "text"}')
    with pytest.raises(ValueError, match='plain text has no "body" column'):
        TextFilesDM(tmp_path, tokenizer="byte", text_column="body").prepare_data()
