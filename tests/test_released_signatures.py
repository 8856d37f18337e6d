"""A call or command written against the last release still means the same. Additions pass."""

import inspect
import json
from ast import literal_eval
from pathlib import Path

import pytest

import lm_datamodules

from support import sentences, write_jsonl
from support.signatures import flags_of, parameters_of

PINNED = json.loads(Path(__file__).with_name("released_signatures.json").read_text())
FACTS = {}
for names, facts in PINNED["names"].items():
    for name in names.split():
        for member, *parameter in facts:
            FACTS.setdefault(name, {}).setdefault(member, []).extend([parameter] * bool(parameter))
# Still accepted, since saved configs hold them, but no longer shown.
HIDDEN = {"TokenFilesDM": {"add_bos", "add_eos", "split_by", "split_seed"}}
# Leaving these out meant "as the sources have it", and still does. None now stands for that.
for parameter in FACTS["MixtureDM"]["__init__"]:
    if parameter[0] in ("shuffle", "add_eos", "split_seed"):
        parameter[3] = "None"
# Likewise these: an export brings its own, and other files get the released values.
for parameter in FACTS["TokenFilesDM"]["__init__"]:
    if parameter[0] in ("seq_len", "batch_format"):
        parameter[3] = "None"
# And these, which now follow the model and the rows.
for members in FACTS.values():
    for parameter in members.get("__init__", ()):
        if parameter[0] in ("tokenizer", "token_weighted") and parameter[3]:
            parameter[3] = "None"


def breaks(released, function, hidden=()):
    """How calls that the `released` parameters allowed would now fail or differ."""
    now, found = parameters_of(function), []
    takes_any = "var_keyword" in [kind for _, kind, _ in now.values()]
    for name, position, kind, default in released:
        if kind.startswith("var_"):
            if kind not in [kind for _, kind, _ in now.values()]:
                found.append(f"{name} is gone")
        elif name not in now:
            if not (name in hidden and takes_any):
                found.append(f"{name} is gone")
        elif position not in (None, now[name][0]):
            found.append(f"{name} has moved")
        elif now[name][1] not in (kind, "positional_or_keyword"):
            found.append(f"{name} is now {now[name][1]}")
        elif default not in (None, now[name][2]):
            found.append(f"{name} now defaults to {now[name][2]}, not {default}")
    old = [name for name, *_ in released]
    for name, (_, kind, default) in now.items():
        if name not in old and default is None and not kind.startswith("var_"):
            found.append(f"{name} is new and required")
    return found


@pytest.mark.parametrize(
    ("function", "found"),
    [
        (lambda a, b=1, *, c=2: 0, []),
        (lambda a=0, b=1, c=2, d=3, *, e=4: 0, []),
        (lambda a, b=1, **options: 0, ["c is gone"]),
        (lambda a, d=0, b=1, *, c=2: 0, ["b has moved"]),
        (lambda a, *, b=1, c=2: 0, ["b has moved"]),
        (lambda a, /, b=1, *, c=2: 0, ["a is now positional_only"]),
        (lambda a, b=1, *, c=3: 0, ["c now defaults to 3, not 2"]),
        (lambda a, b=1, *, c=2, d: 0, ["d is new and required"]),
    ],
)
def test_what_counts_as_a_break(function, found):
    released = parameters_of(lambda a, b=1, *, c=2: 0)
    assert breaks([(name, *rest) for name, rest in released.items()], function) == found


@pytest.mark.parametrize("name", FACTS)
def test_names_members_and_parameters(name):
    assert name in lm_datamodules.__all__
    thing, found = getattr(lm_datamodules, name), {}
    for member, released in FACTS[name].items():
        if member and not hasattr(thing, member):
            found[member] = ["is gone"]
        elif inspect.isroutine(now := getattr(thing, member) if member else thing) or released:
            found[member] = breaks(released, now, HIDDEN.get(name, ()))
    assert {member: problems for member, problems in found.items() if problems} == {}


@pytest.mark.parametrize("name", [name for name in FACTS if name.endswith("DM")])
def test_every_released_default_can_be_passed_and_read_back(name, text_file):
    given = {"path": text_file, "dataset": "me/mine", "data": ["a"]}
    given["sources"] = [lm_datamodules.TextFilesDM(text_file, tokenizer="byte")]
    arguments = {
        key: given[key] if default is None else literal_eval(default)
        for key, _, _, default in FACTS[name]["__init__"]
    }
    data = getattr(lm_datamodules, name)(**arguments)
    assert [
        key for key in arguments.keys() - HIDDEN.get(name, set()) if not hasattr(data, key)
    ] == []


def test_a_mixture_leaves_unset_options_to_its_sources(tmp_path):
    options = {"shuffle": False, "add_eos": False, "split_seed": 7}
    path = write_jsonl(tmp_path / "notes.jsonl", sentences(200))
    source = lm_datamodules.TextFilesDM(path, tokenizer="byte", seq_len=8, seed=1, **options)
    mixture = lm_datamodules.MixtureDM([source], seed=1)
    for split in ("train", "val"):
        alone, mixed = (next(data.iter_batches(split)) for data in (source, mixture))
        assert mixed["input_ids"].tolist() == alone["input_ids"].tolist()


def test_token_files_that_are_no_export_keep_the_released_rows(tmp_path):
    (path := tmp_path / "ids.bin").write_bytes(bytes(20_000))
    data = lm_datamodules.TokenFilesDM(path, dtype="uint16")
    assert (data.seq_len, data.batch_format) == (1024, "hf")


@pytest.mark.parametrize("command", PINNED["flags"])
def test_flags(command):
    assert set(PINNED["flags"][command].split()) - set(flags_of(command)) == set()
