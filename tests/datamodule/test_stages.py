"""A run in stages takes one stream of tokens, whatever its rows, steps and devices."""

import csv
import warnings
from itertools import islice

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from lightning import Callback
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger

from lm_datamodules import BestFit, MixtureDM, PromptDM, Stage

from support import quiet_trainer
from support.training import Recorder, inputs_of, numbered_data, write_numbered

STAGES = [Stage(40, 8, 4), Stage(100, 24), Stage(48, seq_len=12)]


@pytest.fixture
def make(tmp_path):
    path = write_numbered(tmp_path / "a.txt", 60)
    return lambda **options: numbered_data(path, **{"seq_len": 12, "batch_size": 1} | options)


def text_of(batch):
    """Without padding, and nothing for a filler."""
    labels = batch["labels"] if isinstance(batch, dict) else batch[1]
    ids = inputs_of(batch).flatten().tolist() if (labels != -100).any() else []
    return bytes(id_ for id_ in ids if id_ < 256)


def stream(data, tokens):
    return b"".join(map(text_of, islice(data.iter_batches(), tokens)))[:tokens]


def test_the_tokens_come_in_one_order(make):
    order = stream(make(), 2000)
    shapes = st.tuples(st.integers(1, 150), st.integers(1, 7), st.sampled_from([2, 3, 4, 6, 12]))

    @given(st.lists(shapes, min_size=1, max_size=4), st.integers(1, 4), st.integers(1, 3))
    def check(shapes, ranks, batch_size):
        stages = [Stage(tokens, rows * length, length) for tokens, rows, length in shapes]
        options = {"stages": stages, "batch_size": batch_size, "token_weighted": True}
        shares = [make(**options) for _ in range(ranks)]
        steps = [data.iter_steps(rank=n, world_size=ranks) for n, data in enumerate(shares)]
        seen, count = b"", 0
        for step in zip(*steps, strict=True):
            batches = [batch for together in zip(*step, strict=True) for batch in together]
            assert max(batch["input_ids"].numel() for batch in batches) <= 12 * batch_size
            targets = sum((batch["labels"][:, 1:] != -100).sum().item() for batch in batches)
            assert batches[0]["num_items_in_batch"] * len(batches) == pytest.approx(max(1, targets))
            # One token alone, at the start of a longer row, has no target and looks like a filler.
            if not order.startswith(seen + (text := b"".join(map(text_of, batches)))):
                text = bytes([batches[0]["input_ids"][0, 0]]) + text
            seen, count = seen + text, count + 1
        assert order.startswith(seen)
        assert shares[0].tokens_seen - len(seen) in (0, 1)
        assert count == shares[0].total_steps == sum(-(-t // (r * n)) for t, r, n in shapes)

    check()


class Notes(Callback):
    def __init__(self):
        self.validated = []

    def on_fit_start(self, trainer, module):
        self.steps = trainer.estimated_stepping_batches, trainer.datamodule.total_steps

    def on_validation_start(self, trainer, module):
        self.validated.append(trainer.global_step)


def fit(data, resume=None, model=None, **options):
    trainer = quiet_trainer(**options)
    trainer.fit(model := model or Recorder(text_of), data, ckpt_path=resume, weights_only=True)
    trainer.save_checkpoint("last.ckpt")
    steps = {}
    for step, text in model.seen:
        steps[step] = steps.get(step, b"") + text
    return steps


@pytest.mark.parametrize(("interval", "due"), [(1.0, [5, 10, 12]), (4, [4, 5, 8, 10, 12])])
def test_a_trainer_needs_no_setting(make, tmp_path, interval, due):
    data = make(stages=STAGES, val_path=tmp_path / "a.txt")
    saver = ModelCheckpoint("saved", "{step}", save_top_k=-1)
    options = {"callbacks": [notes := Notes(), saver], "enable_checkpointing": True}
    options |= {"logger": CSVLogger(".", version=0), "log_every_n_steps": 1}
    with warnings.catch_warnings(action="error", category=UserWarning):
        steps = fit(data, val_check_interval=interval, **options)
    assert [len(text) for text in steps.values()] == [8] * 5 + [24] * 5 + [20, 24]
    assert b"".join(steps.values()) == stream(make(), 204)
    assert (notes.steps, notes.validated, data.tokens_seen) == ((12, 12), due, 204)
    with open("lightning_logs/version_0/metrics.csv") as file:
        rows = {int(row["step"]): row for row in csv.DictReader(file)}
    logged = [float(rows[5][f"data/{key}"]) for key in ("tokens_seen", "stage", "passes")]
    assert logged == pytest.approx([64, 1, 6 / 20])
    for step in due[:-1]:
        rest = fit(make(stages=STAGES, batch_size=2), f"saved/step={step}.ckpt")
        assert rest == {number: steps[number] for number in range(step, 12)}


def test_only_the_future_may_be_edited(make):
    fit(make(stages=STAGES), max_steps=7)
    state = torch.load("last.ckpt")["TextFilesDM"]

    def resumed(*stages):
        (data := make(stages=stages)).load_state_dict(state)
        return b"".join(map(text_of, data.iter_batches()))

    assert resumed(STAGES[0], Stage(48, 24), Stage(16, 8)) == stream(make(), 104)[88:]
    assert resumed(STAGES[0], Stage(72, 12)) == stream(make(), 112)[88:]
    for stages, message in [
        ([Stage(48, 8, 4), *STAGES[1:]], "Stage 0 has run for 40 tokens"),
        ([STAGES[0], Stage(24, 24)], "Stage 1 has run for 48 tokens"),
        ([Stage(40, 4, 4), *STAGES[1:]], "Stage 0 had tokens_per_step=8"),
        (STAGES[:1], "Stage 1 is missing"),
    ]:
        with pytest.raises(ValueError, match=message):
            resumed(*stages)


def test_a_run_without_stages_may_add_them(make):
    before = fit(make(), max_steps=3)
    data = make(stages=[Stage(48, 12), Stage(16, 8, 4)])
    after = fit(data, "last.ckpt")
    assert b"".join([*before.values(), *after.values()]) == stream(make(), 64)
    assert (list(after), data.tokens_seen) == ([3, 4, 5], 64)


def test_weights_change_with_the_stage_and_passes_are_limited(tmp_path):
    def mixture(**options):
        sources = {
            name: numbered_data(write_numbered(tmp_path / f"{name}.txt", 20, first))
            for name, first in (("a", 1000), ("b", 2000))
        }
        stages = [Stage(80, 8), Stage(80, weights={"a": 1, "b": 4})]
        return MixtureDM(sources, {"a": 9, "b": 1}, stages=stages, batch_size=2, **options)

    sources = stream(mixture(max_passes=1.1), 160)[::4]
    assert (sources[:20].count(b"1"), sources[20:].count(b"1")) == (18, 4)
    with pytest.raises(ValueError, match=r'source "a" 1\.100 times, and max_passes=1\b'):
        quiet_trainer().fit(Recorder(), mixture(max_passes=1))


@pytest.mark.parametrize(
    ("text", "count"), [("2.5B", 25 * 10**8), ("300b", 3 * 10**11), ("1e9", 10**9), ("1,024", 1024)]
)
def test_counts_as_text(text, count):
    assert Stage(text).tokens == count


def test_mistakes(make):
    for wrong, message in [
        (lambda: Stage("2,5B"), "tokens='2,5B'"),
        (lambda: make(stages=[Stage(8, seq_len=5)]), "does not divide"),
        (lambda: make(stages=[Stage(8, 10, 4)]), "such as 12"),
        (lambda: make(stages=[Stage(8, weights=[1])]), "only a MixtureDM"),
        (lambda: fit(make(stages=STAGES), accumulate_grad_batches=2), "accumulate_grad_batches=2"),
        (lambda: fit(make(stages=STAGES), limit_train_batches=2), "limit_train_batches"),
    ]:
        with pytest.raises(ValueError, match=message):
            wrong()


def test_cutting_rows_with_a_mask_is_refused():
    options = {"tokenizer": "byte", "seq_len": 8, "split": (1, 0), "chunking": BestFit()}
    data = PromptDM([("Q: a?", " b")], stages=[Stage(8, 8, 4)], token_weighted=True, **options)
    with pytest.raises(ValueError, match="stage 0 would cut into pieces of 4"):
        next(data.iter_steps())
