"""Holding text out of a source that has no splits of its own."""

import pytest

from lm_datamodules import Packed, TextFilesDM

from support import sentences, stream_of, write_jsonl


def data_for(path, **options):
    return TextFilesDM(path, tokenizer="byte", chunking=Packed(keep_tail=True), **options)


def documents_of(data, split):
    return data.decode(stream_of(data, split)).split("<|endoftext|>")[:-1]


def test_by_document_keeps_duplicates_together_wherever_they_stand(tmp_path):
    texts = sentences(1000)
    data = data_for(write_jsonl(tmp_path / "a.jsonl", texts * 2), split="0.7-0.2-0.1")
    train, val, test = (documents_of(data, split) for split in ("train", "val", "test"))
    assert sorted(train + val + test) == sorted(texts * 2)
    assert sum(len(set(part)) for part in (train, val, test)) == 1000
    assert [len(train), len(val), len(test)] == pytest.approx([1400, 400, 200], rel=0.2)

    reordered = write_jsonl(tmp_path / "b.jsonl", texts[::-1])
    assert set(documents_of(data_for(reordered, split=(0.7, 0.2, 0.1)), "val")) == set(val)
    reseeded = data_for(reordered, split=(0.7, 0.2, 0.1), split_seed=1)
    assert set(documents_of(reseeded, "val")) != set(val)


def test_by_position_cuts_the_tokens(text_file):
    tokens = [*text_file.read_bytes(), 256]
    data = data_for(text_file, split="0.7-0.2-0.1")
    first, second = int(len(tokens) * 0.7), int(len(tokens) * 0.9)
    assert stream_of(data, "train") == tokens[:first]
    assert stream_of(data, "val") == tokens[first:second]
    assert stream_of(data, "test") == tokens[second:]


@pytest.mark.parametrize("split_by", ["document", "position"])
def test_limits_take_a_prefix_and_leave_the_other_split_alone(tmp_path, split_by):
    path = write_jsonl(tmp_path / "a.jsonl", sentences(500))
    whole = data_for(path, split_by=split_by)
    train, val = stream_of(whole), stream_of(whole, "val")
    short = data_for(path, split_by=split_by, max_train_tokens=1e3)
    assert (stream_of(short), stream_of(short, "val")) == (train[:1000], val)
    short = data_for(path, split_by=split_by, max_eval_tokens=100)
    assert (stream_of(short), stream_of(short, "val")) == (train, val[:100])


def test_a_validation_file_inside_the_training_folder_is_not_trained_on(tmp_path):
    for name in ("a", "b"):
        write_jsonl(tmp_path / f"{name}.jsonl", [name])
    (tmp_path / ".link").symlink_to(tmp_path)
    data = data_for(tmp_path, val_path=tmp_path / ".link/b.jsonl")
    assert (documents_of(data, "train"), documents_of(data, "val")) == (["a"], ["b"])
    with pytest.raises(ValueError, match="a.jsonl twice"):
        data_for([tmp_path, tmp_path / ".link/a.jsonl"]).setup()
    with pytest.raises(ValueError, match="has one of its own"):
        data_for(tmp_path, val_path=tmp_path / "b.jsonl", split=(0.5, 0.5)).setup()
