"""From a task's name or YAML file to the harness's own objects.

The harness takes many seconds to index all of its tasks, so it is given only the folders that
mention the names in question.
"""

import os
import re
from collections.abc import Mapping
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import yaml

from ...errors import UserError, first_line

INSTALL = 'pip install "lm-datamodules[tasks]"'


def has_harness() -> bool:
    return find_spec("lm_eval") is not None


def is_yaml(spec: object) -> bool:
    return isinstance(spec, str | os.PathLike) and Path(spec).suffix in (".yaml", ".yml")


def is_task(name: str) -> bool:
    """Whether the harness is installed, and has a task, a group or a tag of this name."""
    return has_harness() and bool(_folders_with(name)) and name in _manager([name]).task_index


def manager_for(spec: str) -> tuple[Any, str]:
    """A `TaskManager`, and the name by which it loads `spec`. Nothing is downloaded."""
    if not has_harness():
        raise UserError(f'The task "{spec}" needs lm-eval. Install it: {INSTALL}.')
    if not is_yaml(spec):
        if is_task(spec):
            return _manager([spec]), spec
        raise UserError(
            f'lm-eval has no task or group "{spec}". Pass a name that `lm-eval ls tasks` lists, '
            "or the path of your own task's .yaml file."
        )
    path = Path(spec).expanduser().resolve()
    try:
        # This loader leaves `!function` as text.
        config = yaml.load(path.read_bytes(), yaml.BaseLoader)
    except (OSError, yaml.YAMLError) as error:
        raise UserError(f"{spec} cannot be read ({first_line(error)}). Check the file.") from error
    if not isinstance(config, dict) or not config.keys() & {"task", "group", "include"}:
        raise UserError(f'{spec} is not a task of lm-eval. Give it a "task" or a "group" key.')
    if "group" not in config:
        return _manager([]), str(path)
    return _manager(_members(config.get("task")), path.parent), config["group"]


def _members(entry: object) -> list[str]:
    """The names in a group's list of tasks, which may hold mappings and further lists."""
    if isinstance(entry, Mapping):
        entry = [entry.get("group"), entry.get("task")]
    if isinstance(entry, list):
        return [name for item in entry for name in _members(item)]
    return [entry] if isinstance(entry, str) else []


def _manager(names: list[str], *own: Path) -> Any:
    """With these names, their members, and all that is in the user's `own` folders."""
    from lm_eval.tasks import TaskManager

    wanted, manager, indexed = set(names), None, None
    while True:
        # Of two tasks with one name, the harness takes that of the first folder.
        folders = sorted({one for name in wanted for one in _folders_with(name)}, reverse=True)
        if manager is None or folders != indexed:
            manager = TaskManager(include_path=[*folders, *own], include_defaults=False)
            indexed = folders
        entries = filter(None, map(manager.task_index.get, wanted))
        members = {name for one in entries for name in _members(one.cfg)}
        if members <= wanted:
            return manager
        wanted |= members


@cache
def _folders_with(name: str) -> list[Path]:
    """The harness's folders that may define `name`."""
    word = re.escape(name).encode()
    pattern = re.compile(rb"""(?:(?:task|group|tag)["']?:|[-,\[])\s*["']?%s(?![\w.-])""" % word)
    return [
        one for one, text in _configs().items() if name.encode() in text and pattern.search(text)
    ]


@cache
def _configs() -> dict[Path, bytes]:
    """Each folder's YAML, end to end. A template that others include may have any name."""
    package = find_spec("lm_eval")
    assert package is not None
    return {
        folder: b"\n".join(
            Path(parent, name).read_bytes()
            for parent, _, names in os.walk(folder)
            for name in names
            if not name.endswith((".py", ".pyc", ".md"))
        )
        for folder in (Path(str(package.origin)).parent / "tasks").iterdir()
    }
