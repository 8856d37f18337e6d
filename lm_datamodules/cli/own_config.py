"""The config of a user's own `LightningCLI`, cut down to what decides its data."""

import inspect
import os
import re
from collections.abc import Collection
from difflib import get_close_matches
from itertools import pairwise
from pkgutil import resolve_name
from typing import Any

import yaml
from lightning.pytorch import callbacks, loggers, strategies
from lightning.pytorch.callbacks import GradientAccumulationScheduler

from ..errors import UserError
from ..evaluation.callback import PerplexityCallback
from ..model.causal_lm import CausalLM
from ..reporting import log, printable

_NEEDED_KEYS = ("data", "trainer", "seed_everything", "ckpt_path")
_NEEDED_CALLBACKS = (PerplexityCallback, GradientAccumulationScheduler)


def narrowed(argv: list[str], known: Collection[str]) -> tuple[list[str], bool]:
    """`argv` with what is needed of each config in its place, and whether a model was left out."""
    # Each argument as a flag and its value, whether or not "=" joins them.
    pairs = [
        one.partition("=")[::2] if one.startswith("--") else (before, one)
        for before, one in pairwise(["", *argv])
    ]
    data_flags = ("--data", "--data.class_path")
    data_class = next((v for flag, v in pairs if flag in data_flags and _is_name(v)), None)
    edits_model = any(one.startswith("--model.") for one in argv)
    result, has_class, lacks_model = list(argv), False, False
    for place, (flag, path) in enumerate(pairs):
        has_class |= flag in data_flags and bool(path)
        if flag not in ("--config", "-c") or not isinstance(whole := _load(path), dict):
            continue
        config = _needed(whole, known, edits_model, path)
        lacks_model |= bool((whole.get("fit") or whole).get("model")) and "model" not in config
        if (data := config.get("data")) and not has_class:
            if isinstance(data, dict) and "class_path" not in data:
                config["data"] = _with_class(data, data_class, path)
            has_class = True
        if config != whole:
            # Text has no folder for the names of other files to start from.
            for key, value in config.items():
                if isinstance(value, str) and key in ("data", "trainer", "model"):
                    beside = os.path.join(os.path.dirname(path), value)
                    config[key] = beside if os.path.isfile(beside) else value
            result[place] = "--config=" * (argv[place] != path) + yaml.dump(config, sort_keys=False)
    return result, lacks_model


def _load(path: str) -> Any:
    """None for what the parser will refuse, or read in another way."""
    if not os.path.isfile(path):
        return None
    try:
        with open(path, "rb") as file:
            return yaml.safe_load(file)
    except yaml.YAMLError:
        return None


def _needed(whole: dict[str, Any], known: Collection[str], edits_model: bool, path: str) -> Any:
    if isinstance(whole.get("fit"), dict):
        whole = whole["fit"]
    # A likely typo stays, for the parser to refuse.
    absent = [key for key in _NEEDED_KEYS if key not in whole]
    config = {
        key: value
        for key, value in whole.items()
        if re.split("[.+]", str(key))[0] in known or _resembles(key, absent)
    }
    if isinstance(model := config.get("model"), dict) and not _is_read(model, edits_model):
        del config["model"]
    if unread := [str(key) for key in whole if key not in config]:
        log.info("Not read from %s: %s", printable(path), printable(", ".join(unread)))
    if isinstance(config.get("trainer"), dict):
        config["trainer"] = _needed_of_trainer(config["trainer"])
    return config


def _is_read(model: dict[str, Any], is_edited: bool) -> bool:
    """Whether it is meant as a `CausalLM`, or other arguments build on it."""
    if (name := model.get("class_path")) is not None:
        if (found := _find(name)) is not None:
            return found is CausalLM or is_edited
        return _is_misspelled(name, ["CausalLM"])
    keys, own = model.get("init_args") or model, inspect.signature(CausalLM).parameters
    return all(_resembles(key, own) for key in keys) and any(_resembles(k, ["model"]) for k in keys)


def _needed_of_trainer(whole: dict[str, Any]) -> dict[str, Any]:
    trainer = dict(whole)
    for key in ("logger", "profiler", "plugins"):
        if any(_find(_name_of(one)) is None for one in _listed(trainer.get(key)) if one):
            del trainer[key]
    for key in ("callbacks", "callbacks+"):
        given = _listed(trainer.get(key))
        if len(kept := list(filter(_is_needed_callback, given))) < len(given):
            trainer[key] = kept
    strategy = trainer.get("strategy")
    if isinstance(strategy, dict) and _cannot_import(strategy.get("class_path")):
        size = (strategy.get("init_args") or {}).get("data_parallel_size")
        parallel = {
            "class_path": "ModelParallelStrategy",
            "init_args": {"data_parallel_size": size},
        }
        trainer["strategy"] = "auto" if size is None else parallel
    return trainer


def _is_needed_callback(callback: Any) -> bool:
    name = _name_of(callback)
    if (found := _find(name)) is not None:
        return issubclass(found, _NEEDED_CALLBACKS) or found.__module__.startswith("lightning.")
    names = [kind.__name__ for kind in _NEEDED_CALLBACKS]
    if _is_misspelled(name, names):
        raise UserError(f"There is no callback {name!r}. Check its name, as in {names[0]}.")
    return not _cannot_import(name)


def _cannot_import(name: Any) -> bool:
    if not _is_name(name) or _find(name) is not None:
        return False
    log.info("Not read, since it cannot be imported: %s", name)
    return True


def _with_class(data: dict[str, Any], name: str | None, path: str) -> dict[str, Any]:
    # A subclass may take the same arguments and make other rows, so they cannot tell the class.
    if name is None:
        raise UserError(
            f"{path}: data has no class_path, as when a LightningCLI has a fixed DataModule. "
            "Name its class, as in --data TextFilesDM or --data my_package.MyData."
        )
    return {"class_path": name} | (data if "init_args" in data else {"init_args": data})


def _find(name: Any) -> type | None:
    if not _is_name(name):
        return None
    if "." not in name:
        own = {"CausalLM": CausalLM, "PerplexityCallback": PerplexityCallback}
        parts = (getattr(module, name, None) for module in (callbacks, loggers, strategies))
        found = own.get(name) or next(filter(None, parts), None)
    else:
        try:
            found = resolve_name(name)
        except (ImportError, AttributeError, ValueError):
            return None
    return found if isinstance(found, type) else None


def _is_misspelled(name: Any, short_names: list[str]) -> bool:
    if str(name).startswith("lm_datamodules."):
        return True
    # `MyCausalLM` is a class of the user's own.
    is_longer = any(short in str(name) for short in short_names)
    return "." not in str(name) and not is_longer and _resembles(name, short_names)


def _resembles(word: object, words: Collection[str]) -> bool:
    return bool(get_close_matches(str(word), words, cutoff=0.75))


def _is_name(value: Any) -> bool:
    is_dotted = isinstance(value, str) and all(map(str.isidentifier, value.split(".")))
    return is_dotted and not os.path.isfile(value)


def _name_of(spec: Any) -> Any:
    return spec.get("class_path") if isinstance(spec, dict) else spec


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]
