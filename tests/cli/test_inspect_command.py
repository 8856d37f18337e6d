import json
import re
from functools import partial

import numpy as np
import pytest
import torch

from lm_datamodules import MixtureDM, TextFilesDM
from lm_datamodules.cli.inspect import main
from lm_datamodules.errors import UserError

from support import quiet_trainer, sentences, write_jsonl
from support.processes import run_ranks
from support.training import Recorder, numbered_data, write_numbered

NUMBERED = {"tokenizer": "byte", "seq_len": 4, "add_eos": False, "split": [1, 0]}
EOS = "<|endoftext|>"


def spec(kind, **arguments):
    return {"class_path": f"lm_datamodules.{kind}", "init_args": arguments}


@pytest.fixture
def inspect(tmp_path, capsys):
    def run(data, *flags, **trainer):
        config = tmp_path / "run.yaml"
        config.write_text(json.dumps({"data": data, "trainer": trainer}, default=str))
        capsys.readouterr()
        main(["--config", str(config), *map(str, flags)])
        return capsys.readouterr().out

    return run


def batches_in(output):
    """Each rank's micro-batches, as lists of (origin, text)."""
    ranks = {}
    for section in output.split("\nrank ")[1:]:
        title, *lines = section.strip("\n").split("\n")
        rows = [
            (origin[2:], text[4:]) for origin, text in zip(lines[::2], lines[1::2], strict=True)
        ]
        ranks.setdefault(int(title.partition(",")[0]), []).append(rows)
    return list(ranks.values())


def numbers_in(output):
    return [
        [[int(re.sub("⟦.*?⟧", "", text)) for _, text in rows] for rows in batches]
        for batches in batches_in(output)
    ]


def _fit(make_data, options, resume_from, save_to):
    model = Recorder()
    trainer = quiet_trainer(strategy="ddp" if options["devices"] > 1 else "auto", **options)
    trainer.fit(model, make_data(), ckpt_path=resume_from, weights_only=True)
    trainer.save_checkpoint(save_to)
    return model.seen


def train(make_data, options, save_to, resume_from=None):
    """For each step of a real fit, each rank's micro-batches."""
    arguments, ranks = (make_data, options, resume_from, save_to), options["devices"]
    seen = run_ranks(_fit, ranks, *arguments) if ranks > 1 else [_fit(*arguments)]
    return {
        step: [[rows for at, rows in batches if at == step] for batches in seen]
        for step, _ in seen[0]
    }


def test_each_step_matches_two_ranks_with_accumulation(inspect, tmp_path):
    path = write_numbered(tmp_path / "rows.txt", 31)
    # Seven batches an epoch, so that its last step accumulates only one.
    options = {"devices": 2, "accumulate_grad_batches": 3, "max_steps": 8}
    steps = train(partial(numbered_data, path, batch_size=2, seed=5), options, tmp_path / "a.ckpt")
    data = spec("TextFilesDM", path=path, batch_size=2, seed=5, **NUMBERED)
    assert [len(batches[0]) for batches in steps.values()] == [3, 3, 1, 3, 3, 1, 3, 3]
    for step, batches in steps.items():
        output = inspect(data, "--step", step, **options)
        assert numbers_in(output) == batches
        number = batches[1][0][0]
        assert batches_in(output)[1][0][0][0] == (
            f"pass {step // 3}, row {number}: rows.txt:1; tokens {4 * number}-{4 * number + 3}"
        )
    output = inspect(data, "--step", 4, "--rank", 1, "--rows", 1, **options)
    assert numbers_in(output) == [[rows[:1] for rows in steps[4][1]]]
    assert "max_steps=8" in inspect(data, "--step", 8, **options)


def mixture(paths, **options):
    return MixtureDM({name: numbered_data(path) for name, path in paths.items()}, **options)


def test_steps_across_a_restart_with_other_ranks_weights_and_a_skip(inspect, tmp_path):
    paths = {
        "low": write_numbered(tmp_path / "low.txt", 23),
        "high": write_numbered(tmp_path / "high.txt", 9, first=5000),
    }
    sources = {name: spec("TextFilesDM", path=path, **NUMBERED) for name, path in paths.items()}
    first, last = tmp_path / "first.ckpt", tmp_path / "last.ckpt"
    early = {"devices": 2, "accumulate_grad_batches": 2, "max_steps": 3}
    steps = train(partial(mixture, paths, weights=[3, 1], batch_size=2), early, first)
    settings = {"weights": [1, 1], "batch_size": 3, "skip_steps": [[5, 7]]}
    late = {"devices": 1, "accumulate_grad_batches": 3, "limit_train_batches": 0.85, "max_steps": 8}
    steps |= train(partial(mixture, paths, **settings), late, last, resume_from=first)
    data = spec("MixtureDM", sources=sources, **settings)
    assert list(steps) == list(range(8))
    for step, batches in steps.items():
        # The first checkpoint foresees what the last one records, whatever its config's Trainer.
        assert numbers_in(inspect(data, "--step", step, "--ckpt_path", first, **late)) == batches
        output = inspect(data, "--step", step, "--ckpt_path", last, devices=4)
        assert numbers_in(output) == batches
        for origin, text in batches_in(output)[0][0]:
            name, row = re.match(r"source (\w+), pass \d+, row (\d+)", origin).groups()
            assert int(text[-4:]) == int(row) + 5000 * (name == "high")
    sharded = tmp_path / "sharded"
    sharded.mkdir()
    last.rename(sharded / "meta.pt")
    assert numbers_in(inspect(data, "--step", 1, "--ckpt_path", sharded)) == steps[1]


def test_a_checkpoint_that_cannot_tell_is_refused(inspect, tmp_path):
    path, checkpoint = write_numbered(tmp_path / "rows.txt", 31), tmp_path / "a.ckpt"
    train(partial(numbered_data, path, seed=1), {"devices": 1, "max_steps": 2}, checkpoint)
    data = partial(spec, "TextFilesDM", path=path, **NUMBERED)
    flags = "--step", 1, "--ckpt_path", checkpoint
    with pytest.raises(UserError, match="differs.*seed"):
        inspect(data(seed=2), *flags)
    with pytest.raises(UserError, match="this data starts at step 2"):
        inspect(data(seed=2, on_data_change="restart"), *flags)
    torch.save({"pytorch-lightning_version": "2.6.0"}, checkpoint)
    with pytest.raises(UserError, match="no data state"):
        inspect(data(seed=1), *flags)
    checkpoint.write_text("half a file")
    with pytest.raises(UserError, match="not a Lightning checkpoint"):
        inspect(data(seed=1), *flags)


def model_parallel(**sizes):
    return {"class_path": "lightning.pytorch.strategies.ModelParallelStrategy", "init_args": sizes}


@pytest.mark.parametrize(
    ("trainer", "ranks"),
    [
        ({"devices": [0, 3], "num_nodes": 3}, 6),
        ({"devices": "1,", "accelerator": "gpu"}, 1),
        ({"accelerator": "cpu"}, 1),
        ({"devices": 4, "num_nodes": 3, "strategy": model_parallel()}, 3),
        ({"strategy": model_parallel(data_parallel_size=2, tensor_parallel_size=4)}, 2),
        ({}, None),
    ],
)
def test_ranks_come_from_the_config_or_are_said_to_be_assumed(inspect, tmp_path, trainer, ranks):
    path = write_numbered(tmp_path / "rows.txt", 60)
    output = inspect(spec("TextFilesDM", path=path, **NUMBERED), "--step", 0, **trainer)
    assert ("ASSUMING" in output) == (ranks is None)
    assert len(batches_in(output)) == (ranks or max(1, torch.cuda.device_count()))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--step", -1], "--step=-1"),
        (["--rank", 0], "Pass --step"),
        (["--step", 0, "--rank", 1], "has 1 rank"),
        (["--step", 0, "--ckpt_path", "gone.ckpt"], "gone.ckpt"),
        (["--step", 0, "--trainer.overfit_batches", 2], "overfit_batches"),
    ],
)
def test_mistakes(inspect, tmp_path, flags, message):
    data = spec("TextFilesDM", path=write_numbered(tmp_path / "rows.txt", 60), **NUMBERED)
    with pytest.raises(UserError, match=message):
        inspect(data, *flags, devices=1)


def test_splits_have_counts_a_histogram_and_marked_rows(inspect, tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", ["ab", "cdefghi", "j", "kl"])
    chunking = spec("Packed", isolate_documents=True, keep_tail=True)
    data = spec("TextFilesDM", path=path, val_path=path, tokenizer="byte", seq_len=6)
    data["init_args"]["chunking"] = chunking
    lines = inspect(data).split("\n")
    assert lines[0] == "train: 4 documents, 16 tokens, 3 rows (0 tokens dropped, 2 padded)"
    assert [line.split()[:2] for line in lines[2:5]] == [["2-3", "3"], ["4-7", "0"], ["8-15", "1"]]
    assert lines[5:11] == [
        "  pass 0, row 0: a.jsonl:1, a.jsonl:2; tokens 0-5",
        f"    ⟦doc 0⟧⟪a⟫b{EOS}⟦doc 1⟧⟪c⟫de",
        "  pass 0, row 1: a.jsonl:2, a.jsonl:3; tokens 6-11",
        f"    ⟦doc 1, continued⟧⟪f⟫ghi{EOS}⟦doc 2⟧⟪j⟫",
        "  pass 0, row 2: a.jsonl:3, a.jsonl:4; tokens 12-15",
        f"    ⟦doc 2, continued⟧⟪{EOS}⟫⟦doc 3⟧⟪k⟫l{EOS}⟦2 padding⟧",
    ]
    assert lines[12].startswith("val: 4 documents")


@pytest.mark.parametrize(
    ("kind", "arguments"),
    [("BestFit", {}), ("PerDocument", {}), ("Packed", {"start_with_bos": True})],
)
def test_ids_masks_and_documents_are_the_batchs(inspect, tmp_path, kind, arguments):
    texts = sentences(40)
    settings = {"path": write_jsonl(tmp_path / "a.jsonl", texts), "tokenizer": "byte"}
    settings |= {"seq_len": 48, "split": [1, 0], "chunking": spec(kind, **arguments)}
    batch = next(TextFilesDM(**settings).iter_batches())
    [[rows]] = batches_in(inspect(spec("TextFilesDM", **settings), "--step=0", "--ids", devices=1))
    for (_, text), ids, labels in zip(rows, batch["input_ids"], batch["labels"], strict=True):
        padding = sum(map(int, re.findall(r"⟦(\d+) padding⟧", text)))
        bare = re.sub("⟦.*?⟧", "", text)
        assert list(map(int, re.findall(r"\d+", bare))) == ids[: len(ids) - padding].tolist()
        assert list(map(int, re.sub("⟪.*?⟫", "", bare).split())) == labels[labels >= 0].tolist()
        for number, is_continued, piece in re.findall(r"⟦doc (\d+)(, continued)?⟧([^⟦]*)", text):
            content = bytes(id_ for id_ in map(int, re.findall(r"\d+", piece)) if id_ < 256)
            whole = texts[int(number)].encode()
            assert content in whole[1:] if is_continued else whole.startswith(content)


def test_a_prompt_is_marked_as_masked(inspect, tmp_path):
    path = tmp_path / "a.jsonl"
    path.write_text(json.dumps({"q": "2+2=", "a": "4"}))
    columns = {"prompt_column": "q", "target_column": "a"}
    output = inspect(spec("PromptDM", data=path, val_data=path, tokenizer="byte", **columns))
    assert f"⟦doc 0⟧⟪2+2=⟫4{EOS}\n" in output


def test_document_text_takes_no_effect(inspect, tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", ["\x1b[2J\r\x9b\u202e[red]⟦doc 7⟧\nb"])
    data = spec("TextFilesDM", path=path, val_path=path, tokenizer="byte")
    data["init_args"]["chunking"] = spec("PerDocument")
    output = inspect(data)
    assert r"⟦doc 0⟧\x1b[2J\r\x9b\u202e[red]\u27e6doc 7\u27e7\nb" in output
    assert output.replace("\n", "").isprintable()


def test_token_files_without_a_tokenizer_or_document_ends(inspect, tmp_path):
    np.save(path := tmp_path / "ids.npy", np.arange(100, 140, dtype=np.uint16))
    output = inspect(spec("TokenFilesDM", path=path, seq_len=4))
    assert "do not record where documents end" in output
    assert (
        f"row 1: no document ends recorded; tokens 4-7; from {path}\n    104 105 106 107" in output
    )
