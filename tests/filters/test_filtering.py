"""A filtered run has the rows of a run on files from which those documents were removed by hand."""

import json
from functools import partial
from itertools import islice
from pathlib import Path

import pytest
import torch
import yaml
from hypothesis import given
from hypothesis import strategies as st

from lm_datamodules import (
    BestFit,
    Exclude,
    MixtureDM,
    Packed,
    PerDocument,
    Sliding,
    TextFilesDM,
    TokenFilesDM,
)
from lm_datamodules.cli.main import main

from support import sentences, write_jsonl
from support.restarts import Leg, run_legs

CHUNKINGS = [
    *(Packed(), Packed(random_offset=True), Sliding(7), PerDocument(), BestFit()),
    Packed(isolate_documents=True, start_with_bos=True, keep_tail=True),
]
OPTIONS = {"tokenizer": "byte", "seq_len": 16, "batch_size": 2, "split": (1, 0)}


def write(folder, texts, without=()):
    """Two files of 20 lines. `without` numbers the documents of both from 0."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    for name, numbers in (("a", range(20)), ("b", range(20, 40))):
        write_jsonl(Path(folder, f"{name}.jsonl"), [texts[n] for n in numbers if n not in without])
    return folder


def places(numbers):
    return [f"{'ab'[number // 20]}.jsonl:{number % 20 + 1}" for number in numbers]


def batches_of(data, count=60):
    batches = islice(data.iter_batches(), count)
    return [{k: v.tolist() if torch.is_tensor(v) else v for k, v in b.items()} for b in batches]


def test_the_rows_are_those_of_files_edited_by_hand(tmp_path):
    texts = sentences(40)
    whole = write(tmp_path / "whole", texts)

    @given(st.sets(st.integers(0, 39), min_size=1, max_size=19), st.sampled_from(CHUNKINGS))
    def check(dropped, chunking):
        edited = write(tmp_path / str(hash(frozenset(dropped))), texts, dropped)
        data = TextFilesDM(whole, filters=[Exclude(places(dropped))], chunking=chunking, **OPTIONS)
        assert batches_of(data) == batches_of(TextFilesDM(edited, chunking=chunking, **OPTIONS))

    check()


def test_a_filtered_mixture_resumes_on_other_ranks(tmp_path):
    texts, dropped = sentences(40), [0, 7, 8, 39]
    other = write_jsonl(tmp_path / "other.jsonl", sentences(9, 1))
    make = partial(mixture, write(tmp_path / "whole", texts), other, [Exclude(places(dropped))])
    legs = [Leg("batch_end", 5, batch_size=4), Leg(ranks=2, workers=1)]
    broken, _ = run_legs(make, legs, tmp_path / "1", max_steps=30)
    make = partial(mixture, write(tmp_path / "edited", texts, dropped), other, [])
    unbroken, _ = run_legs(make, [Leg(batch_size=4)], tmp_path / "2", max_steps=30)
    assert [batch[:2] for batch in broken] == [batch[:2] for batch in unbroken]


def mixture(folder, other, filters, **options):
    sources = {"own": TextFilesDM(folder, chunking=BestFit()), "other": TextFilesDM(other)}
    return MixtureDM(sources, filters=filters, **OPTIONS | options)


def test_locate_gives_the_documents_of_a_row():
    texts = sentences(40)
    other = write_jsonl(Path("other.jsonl"), sentences(9, 1))
    data = mixture(
        write("spk", texts), other, [Exclude("spk/a.jsonl:2-19")], seq_len=99, with_origin=True
    )
    for batch in batches_of(data, 12):
        for ids, source, row in zip(
            *map(batch.get, ["input_ids", "source_index", "row_index"]), strict=True
        ):
            pieces = [
                piece for piece in bytes(min(id_, 255) for id_ in ids).split(b"\xff") if piece
            ]
            found = data.locate(row, source)
            # A row may start at a document's EOS.
            assert len(found) - len(pieces) in (0, 1)
            for piece, (name, file, line) in zip(pieces[::-1], found[::-1], strict=False):
                assert name == data.source_names[source]
                text = json.loads(Path(file).read_text().split("\n")[line - 1])["text"]
                assert piece in text.encode()
    assert data.locate(len(data.train_dataset) - 1)[0].source == "other"


@pytest.mark.parametrize(
    ("place", "kept"),
    [("b.jsonl", 20), ("spk/*.jsonl:1", 38), ("./spk/a.jsonl:3-5", 37), ("*/spk/b.*:20", 39)],
)
def test_a_place_is_matched_by_the_end_of_its_path(place, kept):
    data = TextFilesDM(write("x/spk", sentences(40)), filters=[Exclude(place)], **OPTIONS)
    assert data.train_dataset.summary().startswith(f"{kept} documents")
    assert f"Exclude dropped {40 - kept} document" in data.train_dataset.summary()


@pytest.mark.parametrize("place", ["pk/b.jsonl", "b.jsonl:21", "b.jsonl:0", "spk", "c.jsonl"])
def test_a_place_that_matches_nothing_is_refused(place):
    data = TextFilesDM(
        write("spk", sentences(40)), filters=[Exclude(["a.jsonl:1", place])], **OPTIONS
    )
    with pytest.raises(ValueError, match=f'"{place}", where no training document'):
        data.setup()


def test_filters_cannot_empty_a_source_and_leave_validation_alone():
    folder, options = write("spk", sentences(40)), OPTIONS | {"split": (0.5, 0.5)}
    with pytest.raises(ValueError, match="leaves nothing"):
        TextFilesDM(folder, filters=[Exclude("*.jsonl")], **options).setup()
    filtered = TextFilesDM(folder, filters=[Exclude("a.jsonl")], **options)
    assert filtered.val_dataset.summary() == TextFilesDM(folder, **options).val_dataset.summary()


def test_an_export_is_filtered_by_the_places_of_its_text():
    texts, dropped = sentences(40), [3, 25]
    TextFilesDM(write("spk", texts), **OPTIONS).export("export")
    data = TokenFilesDM("export", filters=[Exclude(places(dropped))], batch_size=2)
    assert batches_of(data) == batches_of(TextFilesDM(write("edited", texts, dropped), **OPTIONS))


def test_inspect_names_places_and_lists_what_was_dropped(capsys):
    texts = sentences(40)
    filters = [
        {"class_path": "Exclude", "init_args": {"places": [p]}} for p in ("a.jsonl:1-2", "a.*:2-3")
    ]
    arguments = OPTIONS | {"path": write("spk", texts), "split": [1, 0], "filters": filters}
    config = {"data": {"class_path": "TextFilesDM", "init_args": arguments}}
    Path("run.yaml").write_text(yaml.safe_dump(config | {"trainer": {"devices": 1}}))

    def inspect(*arguments):
        main(["inspect", "--config", "run.yaml", *arguments])
        return capsys.readouterr().out

    assert [*map(json.loads, inspect("--dropped").splitlines())] == [
        {"place": f"spk/a.jsonl:{n + 1}", "tokens": len(texts[n].encode()) + 1, "filter": "Exclude"}
        | {"matched": "a.*:2-3" if n == 2 else "a.jsonl:1-2"}
        for n in range(3)
    ]
    assert "  spk/b.jsonl:18, token" in inspect("--find", texts[37])
    assert "row 0: spk/a.jsonl:4" in inspect("--step", "0", "--data.shuffle=false")


def test_a_line_that_two_files_have_is_refused_and_a_whole_path_fits_an_export():
    sources = {year: TextFilesDM(write(f"{year}/spk", sentences(40))) for year in ("2023", "2024")}
    with pytest.raises(ValueError, match="fits both .*2023/spk/a.jsonl and .*2024/spk/a.jsonl"):
        MixtureDM(sources, filters=[Exclude("spk/a.jsonl:5")], **OPTIONS).setup()
    (data := TextFilesDM("2023/spk", **OPTIONS)).export("export")
    _, file, line = data.locate(0)[0]
    filtered = TokenFilesDM("export", filters=[Exclude(f"{file}:{line}")])
    assert "Exclude dropped 1 document" in filtered.train_dataset.summary()
