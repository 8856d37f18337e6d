"""The public surface as plain facts. To pin a release, run this with it first on the path:

PYTHONPATH=<release>/src:tests python -m support.signatures > tests/released_signatures.json
"""

import contextlib
import inspect
import io
import json
import re

import lm_datamodules
from lm_datamodules.cli.main import main

COMMANDS = ["fit", "validate", "test", "predict", "prepare", "inspect", "perplexity", "cache"]
OPERATORS = {"__call__", "__getitem__", "__iter__", "__len__"}


def parameters_of(function):
    """Each one's position (None for keyword-only), kind and default (None if it has none)."""
    found = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    return {
        p.name: (
            index if p.kind <= p.POSITIONAL_OR_KEYWORD else None,
            p.kind.name.lower(),
            None if p.default is p.empty else repr(p.default),
        )
        for index, p in enumerate(found)
    }


def members_of(cls):
    """Those that the package defines, apart from the constructor's arguments."""
    ours = [base for base in cls.__mro__ if base.__module__.startswith("lm_datamodules")]
    names = {name for base in ours for name in vars(base) if name[0] != "_" or name in OPERATORS}
    return sorted(names - parameters_of(cls.__init__).keys())


def flags_of(command):
    """Those with a dot are constructors' arguments, which are pinned as such."""
    with contextlib.redirect_stdout(io.StringIO()) as output, contextlib.suppress(SystemExit):
        main([command, "--help"])
    text = re.sub(r"\x1b\[[\d;]*m", "", output.getvalue())
    entries = " ".join(re.findall(r"^  (-\S+(?: \S+)*)", text, re.M))
    return sorted({flag for flag in re.findall(r"(?<!\S)--?\w[\w.-]*", entries) if "." not in flag})


def facts_of(name):
    """(member, parameter, position, kind, default), or only (member,). "" is the name itself."""
    thing = getattr(lm_datamodules, name)
    members = ["__init__", *members_of(thing)] if inspect.isclass(thing) else [""]
    for member in members:
        yield (member,)
        if inspect.isroutine(function := getattr(thing, member) if member else thing):
            for parameter, description in parameters_of(function).items():
                yield member, parameter, *description


if __name__ == "__main__":
    owners = {}
    for name in lm_datamodules.__all__:
        for fact in facts_of(name):
            owners.setdefault(fact, []).append(name)
    groups = {}
    for fact, names in owners.items():
        groups.setdefault(" ".join(names), []).append(fact)
    flags = {command: " ".join(flags_of(command)) for command in COMMANDS}
    text = json.dumps({"names": groups, "flags": flags}, indent=1)
    # One fact to a line.
    print(re.sub(r"\n {4}|\n {3}(?=\])", " ", text))
