"""A live run's data is edited at a restart, and whatever the edit does not name stays as it was."""

import json
import logging
import random
import re
import string
from collections import Counter
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path

import pytest
import yaml

from lm_datamodules import BestFit, Exclude, MixtureDM, Packed, PerDocument, Stage, TextFilesDM
from lm_datamodules.cli.main import main

from support import quiet_trainer, write_jsonl
from support.restarts import Leg, run_legs
from support.training import Recorder

# The documents at each of these lines are written in letters of their own.
BAD = {2: "ABCDEFGH", 5: "IJKLMNOP", 9: "QRSTUVWX"}
OPTIONS = {"tokenizer": "byte", "seq_len": 12, "add_eos": False, "split": (1, 0)}


def write(folder, name):
    rng = random.Random(f"{Path(folder).name} {name}")
    alphabets = [BAD.get(line, string.ascii_lowercase) for line in range(1, 11)]
    Path(folder).mkdir(exist_ok=True)
    texts = ["".join(rng.choices(letters, k=rng.randint(8, 40))) for letters in alphabets]
    return write_jsonl(Path(folder, f"{name}.jsonl"), texts)


@dataclass(frozen=True)
class Config:
    """What the YAML says. `files` are those of the source "a", in the order in which they came."""

    chunking: object
    is_mixture: bool
    has_stages: bool
    files: tuple = ("m",)
    excluded: tuple = ()
    weights: tuple | None = None
    step_rows: int = 6

    def filters(self):
        return [Exclude([f"a/*.jsonl:{line}" for line in self.excluded])] if self.excluded else []

    def data(self, **options):
        options = OPTIONS | options | {"filters": self.filters()}
        if self.has_stages:
            options["stages"] = [Stage(144, 72), Stage(10**5, 12 * self.step_rows)]
        if not self.is_mixture:
            return TextFilesDM("a", chunking=self.chunking, **options)
        sources = {"a": TextFilesDM("a", chunking=self.chunking), "b": TextFilesDM("b")}
        return MixtureDM(sources, self.weights, **options)

    def rows(self, files):
        """Those of a new run on these files."""
        paths = [f"a/{name}.jsonl" for name in files]
        data = TextFilesDM(paths, chunking=self.chunking, filters=self.filters(), **OPTIONS)
        return Counter(text(row["input_ids"]) for row in data.train_dataset)


def text(ids):
    return bytes(id_ for id_ in ids.tolist() if 0 <= id_ < 256).decode()


def run(config, state, steps, ranks, batch_size):
    """Each step's rows as (source, text, targets), and the state after them."""
    shares = []
    for rank in range(ranks):
        data = config.data(batch_size=batch_size, with_origin=True)
        data.load_state_dict(state)
        shares.append([*islice(data.iter_steps(rank=rank, world_size=ranks), steps)])
    rows = [
        [
            (int(source), text(ids), text(labels))
            for batches in zip(*step, strict=True)
            for batch in batches
            for source, ids, labels in zip(
                *map(batch.get, ["source_index", "input_ids", "labels"]), strict=True
            )
        ]
        for step in zip(*shares, strict=True)
    ]
    return rows, json.loads(json.dumps(data.state_dict()))


def edited(config, rng):
    kind = rng.choice(["exclude", "exclude", "add", "add", "both", "future"])
    if kind in ("exclude", "both") and (left := [*BAD.keys() - set(config.excluded)]):
        config = replace(config, excluded=(*config.excluded, rng.choice(left)))
    if kind in ("add", "both"):
        config = replace(config, files=(*config.files, f"{rng.choice('az')}{len(config.files)}"))
    if kind == "future":
        config = replace(config, weights=(rng.randint(1, 4), 2), step_rows=rng.choice([6, 12]))
    return config


def pytest_generate_tests(metafunc):
    if "number" in metafunc.fixturenames:
        metafunc.parametrize("number", range(metafunc.config.getoption("--restarts") // 2))


def test_several_edits_against_a_plain_reference(number):
    rng = random.Random(number)
    chunking = [Packed(), BestFit(isolate_documents=False), PerDocument()][number % 3]
    config = Config(chunking, bool(number // 3 % 2), bool(number // 6 % 2))
    write("a", "m"), write("b", "m")
    state, pending, tokens = {}, Counter(), 0
    for leg in range(5):
        before, config = config, edited(config, rng) if leg else config
        pace = rng.choice([(1, 1), (1, 2), (2, 1), (3, 1), (2, 3)])
        steps, drops_tail = rng.randint(2, 9), not (config.is_mixture or config.has_stages)
        unedited, _ = run(before, state, steps, *pace)
        if added := config.files[len(before.files) :]:
            write("a", *added)
            pending += config.rows(added) if pending else Counter()
        found, later = run(config, state, steps, *pace)
        # The same restart from a later checkpoint changes nothing more.
        first, middle = run(config, state, 1, *pace)
        assert (first + (rest := run(config, middle, steps - 1, *pace))[0], rest[1]) == (
            found,
            later,
        )
        keeps_order = not added and replace(config, excluded=before.excluded) == before
        for step, old in zip(found, unedited, strict=True):
            if drops_tail and pending.total() < len(step):
                pending.clear()
            for place, (source, row, targets) in enumerate(step):
                if source == 0 and not pending:
                    pending, keeps_order = config.rows(config.files), False
                bad = "".join(BAD[line] for line in config.excluded) if source == 0 else ""
                assert targets == "".join(char for char in row if char not in bad)
                assert not keeps_order or (source, row) == old[place][:2]
                if source == 0:
                    assert pending[row], "it came twice in a pass, or is no row"
                    pending -= Counter([row])
            if drops_tail and pending.total() < len(step):
                pending.clear()
        state = later
        data = config.data()
        data.load_state_dict(state)
        assert data.tokens_seen > tokens
        tokens = data.tokens_seen


@pytest.mark.parametrize(("is_mixture", "has_stages"), [(0, 0), (1, 1)])
def test_a_trainer_on_changing_ranks_follows_the_edits(tmp_path, is_mixture, has_stages):
    configs = [Config(Packed(), is_mixture, has_stages)]
    configs.append(replace(configs[0], excluded=(5,)))
    configs.append(replace(configs[1], files=("m", "a1"), weights=(3, 1), step_rows=12))
    paces, state, expected = [(1, 2), (2, 1), (1, 3)], {}, []
    write("a", "m"), write("b", "m")
    for config, pace, steps in zip(configs, paces, (3, 3, 20), strict=True):
        write("a", config.files[-1])
        rows, state = run(config, state, steps, *pace)
        expected += [row.encode() for step in rows for _, row, _ in step]
    Path("a/a1.jsonl").unlink()
    legs = [
        Leg("max_steps", steps, *pace, workers=pace == (1, 3), make_data=partial(data_of, config))
        for config, pace, steps in zip(configs, paces, (3, 3, 20), strict=True)
    ]
    batches, _ = run_legs(None, legs, tmp_path, max_epochs=-1)
    assert [row for _, rows, _ in batches for row in rows] == expected


def data_of(config, **options):
    if not Path(f"a/{config.files[-1]}.jsonl").exists():
        write("a", config.files[-1])
    return config.data(**options)


class Logged(Recorder):
    def __init__(self):
        super().__init__(lambda batch: [*map(text, batch["labels"])])


def fit(data, steps, resume=None, save="a.ckpt"):
    trainer = quiet_trainer(max_steps=steps, limit_val_batches=0)
    trainer.fit(model := Logged(), data, ckpt_path=resume)
    trainer.save_checkpoint(save)
    return dict(model.seen)


def test_an_epoch_ends_where_its_pass_does():
    write("a", "m")
    config = Config(Packed(), False, False)
    fit(config.data(batch_size=1), 3)
    data = replace(config, excluded=(2, 5, 9)).data(batch_size=1)
    quiet_trainer(max_epochs=2).fit(model := Logged(), data, ckpt_path="a.ckpt")
    assert 3 + len(model.seen) == config.rows("m").total() + len(data.train_dataset)


def test_a_new_source_needs_no_weight_in_the_past():
    write("a", "m"), write("b", "m")

    def data(names, weights=None):
        stages = [Stage(48, 24), Stage(96, weights=weights)]
        sources = {name: TextFilesDM(name) for name in names}
        return MixtureDM(sources, {"a": 1}, stages=stages, batch_size=2, **OPTIONS)

    fit(data("a"), 3)
    assert len(fit(data("ab", {"a": 1, "b": 1}), -1, "a.ckpt", "b.ckpt")) == 3
    for resume in ("a.ckpt", None):
        with pytest.raises(ValueError, match="one number for each of a, b"):
            fit(data("ab"), -1, resume, "b.ckpt")


def test_the_current_stage_changes_from_the_resumed_step(caplog):
    write("a", "m"), write("b", "m"), write("new", "m")

    def data(names, *stages):
        sources = {name: TextFilesDM(name) for name in names}
        return MixtureDM(sources, stages=stages, batch_size=2, **OPTIONS)

    first = Stage(48, 24, weights={"a": 1, "b": 0})
    fit(data("ab", first, Stage(480, weights={"a": 1, "b": 1})), 5)
    later = data(["a", "b", "new"], first, Stage(264, 48, weights={"a": 0, "b": 0, "new": 1}))
    with caplog.at_level(logging.INFO, "lm_datamodules"):
        seen = fit(later, -1, "a.ckpt", "b.ckpt")
    assert [line for line in caplog.messages if line.startswith("From")] == [
        "From step 5, at token 120: the rows are new 100.0%; tokens_per_step goes from 24 to 48; "
        "the stages go from 528 to 312 tokens."
    ]
    assert (sorted(seen), later.tokens_seen) == ([5, 6, 7, 8], 48 + 264)
    for stages, message in [
        (
            [replace(first, weights={"a": 1, "b": 1}), Stage(480, weights=[1, 1])],
            "Stage 0 had weights",
        ),
        ([replace(first, tokens=96), Stage(480, weights=[1, 1])], "Stage 0 has run for 48 tokens"),
        ([first, Stage(24, weights=[1, 1])], "Stage 1 has run for 72 tokens"),
        ([first, Stage(480, weights={"a": 1})], "one number for each of a, b"),
    ]:
        with pytest.raises(ValueError, match=message):
            fit(data("ab", *stages), 9, "a.ckpt", "c.ckpt")


def test_inspect_shows_the_edits_and_any_past_step(capsys, cache):
    config = Config(Packed(), False, False)
    write("a", "m")
    seen = fit(config.data(batch_size=2), 3)
    seen |= fit(replace(config, excluded=(2, 5)).data(batch_size=2), 6, "a.ckpt")
    write("a", "b")
    seen |= fit((data := replace(config, excluded=(2, 5, 9)).data(batch_size=2)), 30, "a.ckpt")
    spec = {"class_path": "TextFilesDM", "init_args": dict(data.hparams)}
    Path("run.yaml").write_text(yaml.safe_dump({"data": spec, "trainer": {"devices": 1}}))

    def inspect(*arguments):
        # The past is worked out again where the cache lacks it.
        main(
            [
                "inspect",
                "-c",
                "run.yaml",
                "--ckpt_path=a.ckpt",
                "--data.cache_dir=other",
                *arguments,
            ]
        )
        return capsys.readouterr().out

    table = inspect("--rows=0")
    assert "other filters" in table
    assert "rows of new files" in table
    for step in (1, 4, 5, 7, 29):
        rows = [line for line in inspect(f"--step={step}").splitlines() if line.startswith("    ")]
        assert [re.sub("⟦.*?⟧|⟪.*?⟫| ", "", row) for row in rows] == seen[step]
    bad = json.loads(Path("a/m.jsonl").read_text().split("\n")[1])["text"]
    assert re.search(
        r"a/m.jsonl:2, token \d+ .dropped by a filter.*\n +at steps", inspect(f"--find={bad}")
    )
    for step in (2, 4, 8, 12):
        sought = max(seen[step], key=len)
        steps = [n for n in seen if any(sought in row for row in seen[n])]
        assert f"at steps {steps[0]}" in inspect(f"--find={sought}")
