"""`inspect` on a run in stages, against the batches that the DataModule serves."""

import json
import re
from itertools import islice

import pytest
import torch

from lm_datamodules import BestFit, Packed, TextFilesDM
from lm_datamodules.cli.inspect import main
from lm_datamodules.errors import UserError

from support import sentences, write_jsonl

STAGES = [
    {"tokens": 20, "tokens_per_step": 4, "seq_len": 4},
    {"tokens": 100, "tokens_per_step": 84, "seq_len": 12},
    {"tokens": 72, "tokens_per_step": 72, "seq_len": 24},
]


@pytest.fixture
def options(tmp_path):
    write_jsonl(path := tmp_path / "a.jsonl", sentences(40))
    sizes = {"seq_len": 24, "batch_size": 1, "stages": STAGES, "token_weighted": True}
    return {"path": str(path), "tokenizer": "byte", "seed": 0} | sizes


@pytest.fixture
def inspect(tmp_path, capsys, options):
    def run(*flags, **changes):
        data = {"class_path": "lm_datamodules.TextFilesDM", "init_args": options | changes}
        (config := tmp_path / "run.yaml").write_text(json.dumps({"data": data}))
        capsys.readouterr()
        main([f"--config={config}", "--ids", "--trainer.devices=2", *flags])
        return capsys.readouterr().out

    return run


def shown(output):
    """The rows of each micro-batch, with padding as ids."""

    def ids(line):
        line = re.sub(r"⟦(\d+) padding⟧", lambda found: " 256" * int(found[1]), line)
        return [*map(int, re.findall(r"\d+", re.sub("⟦.*?⟧", "", line)))]

    return [[*map(ids, part.strip().split("\n")[2::2])] for part in output.split("\nrank ")[1:]]


def served(step, ranks, state=None, **options):
    batches = []
    for rank in range(ranks):
        data = TextFilesDM(**options)
        data.load_state_dict(state or {})
        batches += next(islice(data.iter_steps(rank=rank, world_size=ranks), step, None))
    return [batch["input_ids"].tolist() for batch in batches]


def test_the_plan_comes_first(inspect):
    lines = inspect().split("\n")
    assert lines[0] == "Plan: 8 steps, 240 tokens."
    assert [line.split() for line in lines[3:6]] == [
        ["0", "0", "5", "20", "4", "4", "1", "2", "1", "0-1"],
        ["1", "5", "2", "160", "84", "12", "7", "2", "2", "1-2"],
        ["2", "7", "1", "60", "72", "24", "3", "2", "2", "0-1"],
    ]
    huge = inspect(stages=[{"tokens": "10T", "tokens_per_step": 48000}])
    assert huge.startswith("Plan: 208,333,334 steps")


@pytest.mark.parametrize("chunking", [Packed, BestFit])
def test_a_step_shows_what_is_served(inspect, options, chunking):
    for step in (1, 5, 7):
        output = inspect(f"--step={step}", chunking={"class_path": chunking.__name__})
        assert shown(output) == served(step, 2, **options, chunking=chunking())
        assert output.count("padding, with no target") == (step != 5)


@pytest.mark.parametrize("before", [STAGES, None])
def test_past_and_future_of_a_checkpoint(inspect, options, tmp_path, before):
    earlier = options | {"stages": before}
    data = TextFilesDM(**earlier)
    steps = len([*islice(data.iter_steps(), 6 if before else 2)])
    state = data.state_dict()
    torch.save({"pytorch-lightning_version": "2.6", "data": state}, tmp_path / "a.ckpt")
    flag = f"--ckpt_path={tmp_path / 'a.ckpt'}"
    assert shown(inspect(flag, f"--step={steps - 1}")) == served(steps - 1, 1, **earlier)
    assert shown(inspect(flag, f"--step={steps}")) == served(0, 2, state, **options)
    assert f"going on from the checkpoint at step {steps}" in inspect(flag)
    with pytest.raises(UserError, match=f"this data starts at step {steps}"):
        inspect(flag, "--step=0", seed=1, on_data_change="restart")


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--step=8", "end with step 7"),
        ("--trainer.accumulate_grad_batches=2", "Stage 0 accumulates 1"),
        ("--trainer.limit_train_batches=3", "limit_train_batches cannot"),
        ("--data.max_passes=0.001", "max_passes=0.001"),
    ],
)
def test_refusals(inspect, flag, message):
    with pytest.raises(UserError, match=message):
        inspect(flag)
