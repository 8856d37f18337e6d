import gzip
import json
import os
import pickle
import resource
import shutil
import struct
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lm_datamodules import CausalLM, Packed, PerplexityCallback, TokenFilesDM
from lm_datamodules.errors import UserError

from support import digest, quiet_trainer, stream_of

IDS = list(range(300, 400))
ISOLATED = Packed(keep_tail=True, isolate_documents=True)


def whole(path, **options):
    return TokenFilesDM(path, **{"seq_len": 16, "chunking": Packed(keep_tail=True)} | options)


def tokens_of(path, **options):
    return stream_of(whole(path, split=(1, 0), **options))


def documents_of(path, tokens):
    """The lengths of the documents, as the positions of one row of all the tokens show them."""
    data = TokenFilesDM(path, seq_len=tokens, split=(1, 0), chunking=ISOLATED)
    starts = np.flatnonzero(data.train_dataset[0]["position_ids"] == 0)
    return np.diff([*starts, tokens]).tolist()


def write_raw(path, ids=IDS, dtype="<u2"):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    np.array(ids, dtype).tofile(path)
    return path


def write_llmc(path, magic=20240520, version=1, dtype="<u2", count=100):
    header = struct.pack("<3i", magic, version, count).ljust(1024, b"\0")
    Path(path).write_bytes(header + np.array(IDS, dtype).tobytes())


def write_megatron(stem, lengths=(40, 60), firsts=(0, 1, 2), code=8, dtype="<u2", modes=b""):
    """With no `firsts`, in fairseq's layout."""
    write_raw(f"{stem}.bin", range(300, 300 + sum(lengths)), dtype)
    starts = np.cumsum([0, *lengths])[:-1] * np.dtype(dtype).itemsize
    index = b"MMIDIDX\0\0" + struct.pack("<QBQ", 1, code, len(lengths))
    index += struct.pack("<Q", len(firsts)) if firsts else b""
    index += np.array(lengths, "<i4").tobytes() + np.array([*starts, *firsts], "<i8").tobytes()
    Path(f"{stem}.idx").write_bytes(index + modes)


def write_datatrove(name, dtype="<u2", **sidecars):
    write_raw(name, IDS, dtype)
    for suffix, content in sidecars.items():
        Path(f"{name}.{suffix}").write_bytes(bytes(content))


def ends(*values):
    return np.array(values, "<u8").tobytes()


def write_dolma(stem, ids, document_ends, dtype="<u2", rest=',"a,\nb",x.gz,1'):
    write_raw(f"{stem}.npy", ids, dtype)
    bounds = zip([0, *document_ends], document_ends, strict=False)
    rows = "".join(f"{start},{end}{rest}\r\n" for start, end in bounds)
    Path(f"{stem}.csv.gz").write_bytes(gzip.compress(rows.encode()))


def fingerprint_of(path, **options):
    return whole(path, **options).train_dataset.identity()["tokens"]


def test_the_files_of_the_real_tools(shared, expected, cache):
    samples = expected["token_files"]["samples"]
    assert len(samples) == 10
    for sample in samples.values():
        path = shared / sample["folder"]
        if sample["format"] == "megatron":
            path /= sample["files"][0].removesuffix(".bin")
        options = {} if sample["split"] else {"split": (1, 0)}
        if not sample["dtype_recorded"]:
            with pytest.raises(UserError, match="dtype="):
                whole(path).setup()
            options["dtype"] = sample["dtype"]
        data, split = whole(path, **options), sample["split"] or "train"
        ids = stream_of(data, split)
        assert (len(ids), max(ids)) == (sample["tokens"], sample["max_id"])
        assert (ids[:8], digest(ids)) == (sample["first_ids"], sample["sha256_16"])
        store = getattr(data, f"{split}_dataset").by_source[""].store
        assert [Path(shard.name).name for shard in store.shards] == sample["files"]
        assert [shard.count for shard in store.shards] == sample["tokens_per_file"]
        assert {shard.tokens().dtype.name for shard in store.shards} == {sample["dtype"]}
        assert store.documents == sample["documents"]
        if sample["documents"]:
            assert documents_of(path, len(ids)) == sample["document_lengths"]
        else:
            with pytest.raises(UserError, match="where documents end"):
                whole(path, **options, chunking=ISOLATED).setup()
    assert [folder.name for folder in cache.iterdir()] == ["files"]


@given(st.lists(st.integers(0, 9), min_size=1, max_size=8), st.integers(2, 7))
def test_rows_cross_shards(tmp_path_factory, sizes, seq_len):
    folder, bounds = tmp_path_factory.mktemp("shards"), np.cumsum([0, 8, *sizes])
    for number in range(len(bounds) - 1):
        np.save(folder / f"part{number * 4}.npy", np.arange(bounds[number], bounds[number + 1]))
    data = TokenFilesDM(folder, seq_len=seq_len, split=(1, 0), batch_format="xy")
    starts = range(0, bounds[-1] - seq_len, seq_len)
    rows = [([*range(at, at + seq_len)], [*range(at + 1, at + seq_len + 1)]) for at in starts]
    assert [(x.tolist(), y.tolist()) for x, y in data.train_dataset] == rows


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
@pytest.mark.parametrize(("dtype", "order"), [(">u2", "C"), ("<i8", "F"), (">i4", "F")])
def test_any_integer_npy(version, dtype, order):
    with open("a.npy", "wb") as file:
        array = np.array(np.reshape(IDS, (4, 25)), dtype, order=order)
        np.lib.format.write_array(file, array, version)
    assert tokens_of("a.npy") == IDS


def test_llama_3_files_of_llmc():
    write_llmc("a.bin", 20240801, 7, "<u4")
    assert tokens_of("a.bin") == IDS


@pytest.mark.parametrize("path", ["v1.2_doc", "v1.2_doc.idx", "v1.2_doc.bin", "v1.2*", "."])
def test_megatron_documents_of_several_sentences_or_none(path):
    write_megatron("v1.2_doc", [10, 20, 30, 40], [0, 0, 2, 2, 3, 4], modes=bytes(4))
    assert (tokens_of(path), documents_of(path, 100)) == (IDS, [30, 30, 40])


def test_fairseq():
    write_megatron("a", firsts=(), code=9, dtype="<u4")
    assert (tokens_of("a"), documents_of("a", 100)) == (IDS, [40, 60])


@pytest.mark.parametrize(
    ("dtype", "sidecars"),
    [
        ("<u4", {"index": ends(30, 100)}),
        ("<u4", {"metadata": b"a|b|4\n100\n100 T"}),
        ("<u2", {"metadata": b"Unknown Tokenizer|2|2\n100\n100 T"}),
        ("<u2", {"metadata": b"gpt2\n100\n100 T"}),
    ],
)
def test_either_datatrove_sidecar_settles_the_dtype(dtype, sidecars):
    write_datatrove("000_a.ds", dtype, **sidecars)
    Path("001_a.ds").touch()
    Path("a.ds.metadata").write_text("gpt2|2\n100\n100 T")
    assert tokens_of(".") == IDS


def test_datatrove_loss_mask():
    write_datatrove("a.ds", index=ends(100), loss=[id_ % 3 > 0 for id_ in IDS])
    row = whole("a.ds", seq_len=100, split=(1, 0)).train_dataset[0]
    assert row["labels"].tolist() == [id_ if id_ % 3 else -100 for id_ in IDS]


@pytest.mark.parametrize("dtype", ["<u2", "<u4"])
@pytest.mark.parametrize("eos", [[], [0], [50279]])
@pytest.mark.parametrize("count", [3, 64, 200])
def test_dolma(dtype, eos, count):
    rng = np.random.default_rng(0)
    lengths = (2 * rng.integers(1, 5, count)).tolist()
    ids = [id_ for n in lengths for id_ in [*rng.integers(1, 50000, n - len(eos)), *eos]]
    write_dolma("part-0-00000", ids, np.cumsum(lengths), dtype, **{"rest": ""} if eos else {})
    write_dolma("part-1-00000", [0] * 50, [])
    assert (tokens_of("."), documents_of(".", len(ids))) == (ids, lengths)


@pytest.mark.parametrize("dtype", ["<u2", "<u4"])
@pytest.mark.parametrize("eos", [0, 50279])
def test_a_long_dolma_sidecar_is_read_only_for_its_documents(dtype, eos):
    write_dolma("a", [5, 6, eos] * 100, [*range(3, 298, 3), 999], dtype)
    assert tokens_of("a.npy") == [5, 6, eos] * 100
    with pytest.raises(UserError, match=r"a\.csv\.gz is damaged"):
        documents_of("a.npy", 300)


BAD_FILES = {
    "float64 values": lambda: np.save("a.npy", np.zeros(9)),
    "object values": lambda: np.save("a.npy", np.array([[1], [1, 2]], object)),
    r"shape \(2, 2, 2\)": lambda: np.save("a.npy", np.zeros((2, 2, 2), int)),
    "a.npy is damaged: it has 200": lambda: (np.save("a.npy", IDS), os.truncate("a.npy", 200)),
    "header cannot be read": lambda: (np.save("a.npy", IDS), os.truncate("a.npy", 20)),
    "a.npz is not a token file": lambda: np.savez("a.npz", IDS),
    "a.bin does not record": lambda: write_raw("a.bin"),
    "a.ds does not record": lambda: write_raw("a.ds"),
    "holds no tokens": lambda: write_raw("a.bin", []),
    "Git LFS": lambda: Path("a.bin").write_text("version https://git-lfs.github.com/spec/v1"),
    "broken link": lambda: Path("a.bin").symlink_to("gone"),
    "version 2": lambda: write_llmc("a.bin", version=2),
    "header says 1,226": lambda: write_llmc("a.bin", count=101),
    "multiple-choice": lambda: write_llmc("a.bin", 20240522),
    "TNTIDX": lambda: (write_raw("a.bin"), Path("a.idx").write_bytes(b"TNTIDX\0\0")),
    "dtype code 6": lambda: write_megatron("a", code=6),
    "a.idx says 200": lambda: (write_megatron("a"), os.truncate("a.bin", 100)),
    "a.idx is damaged": lambda: (write_megatron("a"), os.truncate("a.idx", 70)),
    "99 ids of a.ds.index": lambda: write_datatrove("a.ds", index=ends(99)),
    "100 ids of 4 bytes": lambda: write_datatrove("a.ds", metadata=b"x|4\n100\n"),
    "implies 4-byte": lambda: write_datatrove("a.ds", index=ends(50), metadata=b"x|2\n100\n"),
    "loss is damaged": lambda: write_datatrove("a.ds", index=ends(100), loss=[1]),
    "99 ids of a.csv.gz": lambda: write_dolma("a", IDS, [99]),
    "not gzipped": lambda: (write_raw("a.npy"), Path("a.csv.gz").write_text("0,100")),
    "Megatron uint16.*Megatron int32": lambda: (
        write_megatron("a"),
        write_megatron("b", code=4, dtype="<i4"),
    ),
    "tokenizer x.*tokenizer y": lambda: (
        write_datatrove("a.ds", metadata=b"x|2\n100\n"),
        write_datatrove("b.ds", metadata=b"y|2\n100\n"),
    ),
}


@pytest.mark.parametrize("message", BAD_FILES)
def test_bad_files(message):
    BAD_FILES[message]()
    with pytest.raises(UserError, match=message):
        whole("*").setup()


def test_a_list_joins_what_a_folder_may_not():
    write_megatron("a")
    write_llmc("b.bin")
    assert tokens_of(["b.bin", "a"]) == IDS * 2


def test_a_wrong_dtype():
    write_llmc("a.bin")
    with pytest.raises(UserError, match="recorded as uint16"):
        tokens_of("a.bin", dtype="uint32")
    with pytest.raises(UserError, match="no whole number of uint32"):
        tokens_of(write_raw("b.bin", IDS[1:]), dtype="uint32")
    with pytest.raises(UserError, match="Every second id"):
        tokens_of(write_raw("c.bin", IDS, "<u4"), dtype="uint16")


@pytest.mark.parametrize(
    "option",
    [
        {"add_bos": True},
        {"add_eos": False},
        {"split_by": "document"},
        {"split_seed": 1},
        {"pad_token": "a"},
        {"tokenizer": "char"},
        {"dtype": "float16"},
        {"dtype": "uint17"},
    ],
)
def test_options_that_cannot_apply(option):
    with pytest.raises(UserError, match=f"{next(iter(option))}="):
        TokenFilesDM("a.bin", **option)


def test_three_shares_by_position():
    data = whole(write_raw("a.bin"), dtype="uint16", split="0.7-0.2-0.1")
    parts = [stream_of(data, split) for split in ("train", "val", "test")]
    assert parts == [IDS[:70], IDS[70:90], IDS[90:]]


@pytest.mark.parametrize(
    "names",
    [
        ("train.bin", "val.bin", "test.bin"),
        ("interval_latest.bin", "x_valid_0.bin", "x-Test1.bin"),
        ("train/c4/part-0.npy", "validation/c4/part-0.npy", "test/c4/part-0.npy"),
    ],
)
def test_splits_named_in_files_and_folders(names):
    paths = [write_raw(f"dev/{name}", [n] * 9) for n, name in enumerate(names)]
    for path in ("dev", "dev/**/*.*", paths):
        data = whole(path, dtype="uint16")
        for n, split in enumerate(("train", "val", "test")):
            assert stream_of(data, split) == [n] * 9


def test_val_path_and_test_path():
    for n, name in enumerate(["a.bin", "b.bin", "c.bin", "val.bin"]):
        write_raw(name, [n] * 9)
    data = whole(".", dtype="uint16", val_path="b.bin", test_path="c.bin")
    for n, split in enumerate(("train", "val", "test")):
        assert stream_of(data, split) == [n] * 9


def test_a_validation_file_alone_is_trained_on_only_when_asked():
    data = whole(write_raw("val.bin"), dtype="uint16")
    assert stream_of(data, "val") == IDS
    with pytest.raises(UserError, match=r'no "train" split.*split='):
        data.train_dataloader()
    assert tokens_of("val.bin", dtype="uint16") == IDS


@pytest.mark.parametrize("id_", [257, -1])
def test_an_id_outside_the_vocabulary_names_its_file(id_):
    np.save("a.npy", [1] * 6)
    np.save("b.npy", [1, id_])
    rows = TokenFilesDM(".", "byte", seq_len=4, split=(1, 0)).train_dataset
    assert rows[0]["input_ids"].tolist() == [1] * 4
    with pytest.raises(UserError, match=rf"b\.npy holds the id {id_}"):
        rows[1]


@pytest.mark.parametrize("dtype", [np.uint16, torch.uint16])
def test_training_and_resuming_with_no_tokenizer(dtype):
    data = TokenFilesDM(write_raw("a.bin"), None, dtype, seq_len=4, batch_size=2)
    for use in (lambda: data.vocab_size, lambda: data.encode("a"), lambda: data.decode([1])):
        with pytest.raises(UserError, match="tokenizer="):
            use()
    model = CausalLM({"model_type": "gpt2", "n_layer": 1, "n_head": 1, "n_embd": 8}, vocab_size=400)
    trainer = quiet_trainer(max_steps=2)
    trainer.fit(model, datamodule=data)
    trainer.save_checkpoint("a.ckpt")
    again = TokenFilesDM.load_from_checkpoint("a.ckpt", weights_only=True)
    assert (again.dtype, again.state_dict()) == ("uint16", data.state_dict())
    with pytest.raises(UserError, match="PerplexityCallback.*tokenizer="):
        quiet_trainer(callbacks=[PerplexityCallback()]).validate(model, datamodule=again)


def test_the_fingerprint_follows_content_and_not_place():
    write_megatron("old/a", [10] * 500, range(501))
    write_dolma("old/b", IDS, [40, 100])
    before = fingerprint_of(["old/a", "old/b.npy"])
    shutil.copytree("old", "new", copy_function=shutil.copy)
    sidecar = Path("new/b.csv.gz")
    sidecar.write_bytes(gzip.compress(gzip.decompress(sidecar.read_bytes()), 1, mtime=5))
    paths = ["new/a", "new/b.npy"]
    seen = [fingerprint_of(paths)]
    assert seen == [before]
    write_megatron("new/a", [10] * 500, [*range(499), 500, 500])
    seen.append(fingerprint_of(paths))
    write_dolma("new/b", IDS, [41, 100])
    seen.append(fingerprint_of(paths))
    write_raw("new/a.bin", [*range(300, 5299), 7])
    seen += [fingerprint_of(paths), fingerprint_of(paths[::-1])]
    seen += [fingerprint_of(write_raw("c.bin"), dtype=dtype) for dtype in ("<u2", ">u2")]
    assert len(set(seen)) == 7


def test_a_trillion_tokens_are_sampled_and_not_scanned():
    os.truncate(write_raw("a.bin"), 2 * 10**12)
    before = fingerprint_of("a.bin", dtype="uint16")
    with open("a.bin", "r+b") as file:
        file.seek(-2, os.SEEK_END)
        file.write(b"\x07\0")
    data = TokenFilesDM("a.bin", dtype="uint16", seq_len=1000)
    assert data.val_dataset[-1]["input_ids"][-2:].tolist() == [0, 7]
    assert data.train_dataset.identity()["tokens"] != before
    assert len(pickle.dumps(data)) < 20_000
    os.remove("a.bin")


def test_5000_shards_under_a_limit_of_1024_open_files():
    for number in range(5000):
        write_raw(f"{number}.bin", [number] * 3)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, limits[1]))
    try:
        assert tokens_of(".", dtype="uint16", seq_len=500) == np.repeat(range(5000), 3).tolist()
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def write_litdata(name, items, code="no_header_tensor:16", dtype="<i4", **config):
    content = [np.array(item, dtype).tobytes() for item in items]
    offsets = 4 * (len(items) + 2) + np.cumsum([0, *map(len, content)])
    Path(name).write_bytes(np.array([len(items), *offsets], "<u4").tobytes() + b"".join(content))
    chunk = {"filename": name, "dim": config.pop("dim", sum(map(len, items)))}
    index = {"chunks": [chunk], "config": {"data_format": [code], **config}}
    Path("index.json").write_text(json.dumps(index))


@pytest.mark.parametrize(
    ("code", "dtype"), [("no_header_tensor:16", "<i4"), ("no_header_numpy:5", "<u2")]
)
def test_litdata_chunks(code, dtype):
    write_litdata("chunk-0-0.bin", [IDS[:30], IDS[30:]], code, dtype)
    assert tokens_of(".") == IDS
    assert documents_of(".", 100) == [30, 70]


def test_litdata_chunks_that_are_not_plain_ids():
    for config in ({"dim": None}, {"compression": "zstd"}, {"code": "no_header_tensor:1"}):
        write_litdata("chunk-0-0.bin", [IDS], **config)
        with pytest.raises(UserError, match=r"chunk-0-0\.bin .* item_loader=TokensLoader"):
            tokens_of(".", dtype="int32")
    write_litdata("chunk-0-0.bin", [IDS], dim=99)
    with pytest.raises(UserError, match="not the 99 ids"):
        tokens_of(".")
    os.rename("chunk-0-0.bin", "renamed.bin")
    with pytest.raises(UserError, match="not listed"):
        tokens_of(".", dtype="int32")
    os.remove("index.json")
    with pytest.raises(UserError, match=r"index\.json .* is not beside it"):
        tokens_of(".", dtype="int32")
    assert tokens_of(write_raw("chunk-0-0.bin"), dtype="uint16") == IDS


@pytest.mark.parametrize(("code", "dtype"), [(8, "<u2"), (4, "<i4")])
def test_lit_gpt_packed_files(code, dtype):
    content = b"LITPKDS" + struct.pack("<QBQ", 1, code, 100) + np.array(IDS, dtype).tobytes()
    Path("a.bin").write_bytes(content)
    assert tokens_of("a.bin") == IDS
    Path("a.bin").write_bytes(content[:-4])
    with pytest.raises(UserError, match="its header says"):
        tokens_of("a.bin")


@pytest.mark.parametrize("vocabulary", [4, 65, 50_257, 262_208])
def test_every_wrong_width_is_noticed_and_no_right_one(vocabulary):
    # As often as real tokens, after some padding.
    ids = (vocabulary ** np.random.default_rng(0).random(4000)).astype(int)
    ids[:600] = 0
    for written in (size for size in (1, 2, 4, 8) if vocabulary < 256**size):
        path = write_raw("a.bin", ids, f"<u{written}")
        # Bytes taken two at a time are possible ids, as are tiny ids taken in any number.
        for read in (size for size in (1, 2, 4, 8) if size <= written or written > 1):
            if read > written and vocabulary < 256:
                continue
            if read == written:
                assert tokens_of(path, dtype=f"u{read}") == ids.tolist()
                continue
            with pytest.raises(UserError, match="a.bin.*dtype="):
                tokens_of(path, dtype=f"u{read}")


def test_a_wrong_sign_and_text_as_ids():
    with pytest.raises(UserError, match="ids such as -25,536"):
        tokens_of(write_raw("a.bin", [40_000, 300] * 50), dtype="int16")
    Path("b.bin").write_text("The quick brown fox.\n" * 40)
    with pytest.raises(UserError, match="looks like text.*np.save"):
        tokens_of("b.bin", dtype="uint16")
    np.save("b.npy", ids := np.memmap("b.bin", "uint16", "r"))
    assert tokens_of("b.npy") == ids.tolist()
