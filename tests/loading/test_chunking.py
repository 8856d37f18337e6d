"""Every chunking, in both formats, against plain lists."""

import pickle
from itertools import pairwise

import numpy as np
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from transformers import AutoConfig, AutoModelForCausalLM

from lm_datamodules import BestFit, Packed, PerDocument, Sliding, TextFilesDM
from lm_datamodules.sources import files

from support import sentences, write_jsonl

# The byte tokenizer's BOS, EOS and padding, so that nothing can tell them apart by id.
MARK = 256
texts = st.lists(st.text("abcdef", max_size=4) | st.text("abcdef", max_size=30), max_size=14)
chunkings = st.one_of(
    st.builds(
        Packed,
        offset=st.integers(0, 9),
        start_with_bos=st.booleans(),
        isolate_documents=st.booleans(),
        keep_tail=st.booleans(),
    ),
    st.builds(Sliding, st.integers(1, 12)),
    st.just(PerDocument()),
    st.just(BestFit()),
)


def reference_rows(documents, chunking, seq_len, extra):
    """Rows of (id, document, place in the stream). A BOS that a row is given has no place."""
    width, places = seq_len + extra, iter(range(10**6))
    documents = [[(id_, n, next(places)) for id_ in ids] for n, ids in enumerate(documents)]
    stream = [token for document in documents for token in document]
    if isinstance(chunking, Sliding):
        return [
            stream[at : at + width] for at in range(0, len(stream) - width + 1, chunking.stride)
        ]
    if isinstance(chunking, PerDocument):
        return [document[:width] for document in documents]
    if isinstance(chunking, BestFit):
        pieces = [doc[at : at + width] for doc in documents for at in range(0, len(doc), width)]
        rows, last_used = [], []
        for turn, piece in enumerate(sorted(pieces, key=len, reverse=True)):
            fitting = [n for n, row in enumerate(rows) if len(row) + len(piece) <= width]
            if not fitting:
                fitting = [len(rows)]
                rows.append([])
                last_used.append(0)
            best = max(fitting, key=lambda n: (len(rows[n]), last_used[n]))
            rows[best] += piece
            last_used[best] = turn
        return rows
    step = seq_len - chunking.start_with_bos
    rows = [stream[at : at + step + extra] for at in range(chunking.offset, len(stream), step)]
    rows = [row for row in rows if len(row) > (extra if chunking.keep_tail else step + extra - 1)]
    return [[(MARK, row[0][1], None), *row] if chunking.start_with_bos else row for row in rows]


def reference_batch(rows, chunking, seq_len, extra):
    isolated = isinstance(chunking, BestFit) or getattr(chunking, "isolate_documents", False)
    width = seq_len + extra
    if isinstance(chunking, PerDocument):
        width = max(1 + extra, *map(len, rows))
    ids, labels, masks, positions = [], [], [], []
    for row in rows:
        padded = row + [(MARK, "padding", None)] * (width - len(row))
        owners = [owner for _, owner, _ in padded]
        positions.append([owners[:at].count(owner) for at, owner in enumerate(owners)])
        ids.append([id_ for id_, _, _ in padded])
        masks.append([int(owner != "padding") for owner in owners])
        marks = zip(ids[-1], masks[-1], positions[-1], strict=True)
        labels.append([i if real and (at or not isolated) else -100 for i, real, at in marks])
    if extra:
        x, y = [row[:-1] for row in ids], [row[1:] for row in labels]
        return (x, y, [row[:-1] for row in positions]) if isolated else (x, y)
    if isolated:
        return {"input_ids": ids, "labels": labels, "position_ids": positions, "use_cache": False}
    return {"input_ids": ids, "labels": labels, "attention_mask": masks}


def has_target(row, chunking):
    isolated = isinstance(chunking, BestFit) or getattr(chunking, "isolate_documents", False)
    return any(one[1] == other[1] or not isolated for one, other in pairwise(row))


def as_lists(batch):
    if isinstance(batch, tuple):
        assert {tensor.dtype for tensor in batch} == {torch.int64}
        return tuple(tensor.tolist() for tensor in batch)
    return {key: value if value is False else value.tolist() for key, value in batch.items()}


@pytest.mark.parametrize("batch_format", ["hf", "xy"])
def test_rows_and_summary(tmp_path_factory, monkeypatch, batch_format):
    monkeypatch.setattr(files, "TASK_BYTES", 60)
    extra = int(batch_format == "xy")

    @given(texts, chunkings, st.integers(2, 9), st.booleans(), st.booleans())
    @settings(max_examples=120)
    def check(texts, chunking, seq_len, add_eos, is_cut):
        documents = [[*text.encode(), *[MARK] * add_eos] for text in texts if text]
        assume(documents)
        if is_cut:
            # The validation half starts, and the training half ends, inside a document.
            tagged = [(id_, n) for n, ids in enumerate(documents) for id_ in ids]
            assume(len(tagged) > 1)
            tagged = tagged[len(tagged) // 2 :]
            documents = [[id_ for id_, m in tagged if m == n] for n in range(len(documents))]
            documents = [ids for ids in documents if ids]
        path = write_jsonl(tmp_path_factory.mktemp("text") / "a.jsonl", texts)
        data = TextFilesDM(
            path,
            tokenizer="byte",
            seq_len=seq_len,
            chunking=chunking,
            batch_format=batch_format,
            add_eos=add_eos,
            split=(0.5, 0.5) if is_cut else (1, 0),
            split_by="position",
        )
        dataset = pickle.loads(pickle.dumps(data.val_dataset if is_cut else data.train_dataset))
        starts_with_bos = getattr(chunking, "start_with_bos", False) and documents[0][0] == MARK
        assume(not starts_with_bos)
        rows = reference_rows(documents, chunking, seq_len, extra)
        used = {place for row in rows for _, _, place in row} - {None}
        padded = sum(seq_len + extra - len(row) for row in rows)
        rows = [row for row in rows if has_target(row, chunking)]
        assert len(dataset) == len(rows)
        for first in range(0, len(rows), 3):
            batch = dataset.batch(range(len(rows))[first : first + 3])
            assert as_lists(batch) == reference_batch(
                rows[first : first + 3], chunking, seq_len, extra
            )

        dropped = sum(map(len, documents)) - len(used)
        is_ragged = isinstance(chunking, PerDocument)
        padding = "padded as needed" if is_ragged else f"{padded} padded"
        assert dataset.summary().startswith(f"{len(documents)} document")
        assert f"({dropped} token{'s' * (dropped != 1)} dropped, {padding}" in dataset.summary()

    check()


@pytest.mark.parametrize("batch_format", ["hf", "xy"])
@pytest.mark.parametrize("keep_tail", [False, True])
def test_a_random_offset_depends_on_seed_pass_and_row_alone(tmp_path, batch_format, keep_tail):
    (tmp_path / "a.txt").write_text("".join(map(chr, range(256, 256 + 403))), encoding="utf-8")

    def offsets(seed, batch_size):
        data = TextFilesDM(
            tmp_path / "a.txt",
            val_path=tmp_path / "a.txt",
            tokenizer="char",
            add_eos=False,
            seq_len=8,
            shuffle=False,
            seed=seed,
            batch_size=batch_size,
            batch_format=batch_format,
            chunking=Packed(random_offset=True, keep_tail=keep_tail),
        )
        key = 0 if batch_format == "xy" else "input_ids"
        assert [row[key][0] for row in data.val_dataset][:50] == list(range(0, 400, 8))
        loader = data.train_dataloader()
        passes = [torch.cat([batch[key] for batch in loader]) for _ in range(2)]
        assert all(rows[:49].diff().eq(1).all() for rows in passes)
        return [(rows[:, 0] - torch.arange(len(rows)) * 8).tolist() for rows in passes]

    first, second = offsets(seed=1, batch_size=1)
    assert set(first) == set(range(8))
    assert first != second
    assert [rows[:49] for rows in offsets(seed=1, batch_size=7)] == [first[:49], second[:49]]
    assert offsets(seed=2, batch_size=1)[0] != first


@pytest.mark.parametrize("chunking", [Packed(isolate_documents=True, keep_tail=True), BestFit()])
@pytest.mark.parametrize("kind", ["llama", "gpt2", "gpt_neox"])
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_an_isolated_document_gets_the_logits_it_gets_alone(tmp_path, chunking, kind, attention):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = AutoConfig.for_model(kind, vocab_size=257, initializer_range=0.5, **sizes)
    model = AutoModelForCausalLM.from_config(config, attn_implementation=attention).eval()
    path = write_jsonl(tmp_path / "a.jsonl", sentences(12))
    data = TextFilesDM(path, tokenizer="byte", seq_len=128, split=(1, 0), chunking=chunking)
    batch = data.train_dataset.batch(range(len(data.train_dataset)))
    logits = model(**batch).logits
    for ids, positions, packed in zip(
        batch["input_ids"], batch["position_ids"], logits, strict=True
    ):
        for piece in np.split(np.arange(128), np.flatnonzero(positions == 0)[1:]):
            alone = model(ids[None, piece]).logits[0]
            torch.testing.assert_close(packed[piece], alone, atol=2e-4, rtol=1e-3)


def test_a_plan_is_cached_repaired_and_optional(tmp_path, cache):
    path = write_jsonl(tmp_path / "a.jsonl", sentences(200))

    def rows():
        dataset = TextFilesDM(
            path, tokenizer="byte", split=(1, 0), chunking=BestFit()
        ).train_dataset
        return as_lists(dataset.batch(range(len(dataset))))

    first = rows()
    (plan,) = cache.glob("plans/*.bin")
    written = plan.stat().st_mtime_ns
    assert (rows(), plan.stat().st_mtime_ns) == (first, written)
    plan.write_bytes(plan.read_bytes()[:-8])
    assert rows() == first
    plan.parent.rename(cache / "moved")
    plan.parent.touch()
    assert rows() == first


def test_best_fit_pads_under_one_percent_of_c4(shared):
    folder = shared / "hub/NeelNanda/c4-10k/data"
    dataset = TextFilesDM(folder, split=(1, 0), chunking=BestFit()).train_dataset
    assert dataset.by_source[""].rows.padded < 0.01 * 1024 * len(dataset)
