"""A run's config: the `LightningCLI` that parses it, and reading it without a model."""

import inspect
import os
import re
from argparse import ArgumentError
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import yaml
from jsonargparse import Namespace, set_parsing_settings
from lightning.pytorch import (
    Callback,
    LightningDataModule,
    LightningModule,
    Trainer,
    callbacks,
)
from lightning.pytorch.callbacks import GradientAccumulationScheduler
from lightning.pytorch.cli import ArgsType, LightningArgumentParser, LightningCLI

import lm_datamodules

from ..corpora.mixture import migrated
from ..datamodule import LMDataModule
from ..errors import UserError, check_choice
from ..evaluation.callback import ScoringCallback
from ..model.causal_lm import CausalLM
from ..model.checkpoints import read_checkpoint
from ..model.vocabulary import has_tokenizer
from ..reporting import log, printable
from . import PROGRAM
from .main import gist


class ConfigCLI(LightningCLI):
    """The model is a `CausalLM` unless it has a `class_path`, and mistakes raise `UserError`."""

    def __init__(self, argv: list[str], **options: Any) -> None:
        # They are about Lightning's calls, which the user cannot change.
        os.environ.setdefault("JSONARGPARSE_DEPRECATION_WARNINGS", "off")
        # For a DataModule as a Slice's `data`.
        set_parsing_settings(instantiate_subclass_spec_in_any=True)
        # A short name, as in --data WikiTextDM, is known only once its class has been imported.
        for name in dir(lm_datamodules):
            getattr(lm_datamodules, name)
        super().__init__(args=argv, seed_everything_default=0, **options)

    def init_parser(self, **kwargs: Any) -> LightningArgumentParser:
        return super().init_parser(exit_on_error=False, allow_abbrev=False, **kwargs)

    def add_core_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_lightning_class_args(self.trainer_class, "trainer")
        parser.add_subclass_arguments((CausalLM, LightningModule), "model", fail_untyped=False)
        parser.add_subclass_arguments(LightningDataModule, "data", fail_untyped=False)

    def parse_arguments(self, parser: LightningArgumentParser, args: ArgsType) -> None:
        assert isinstance(args, list)
        for before, argument in pairwise(["", *args]):
            path = argument.removeprefix("--config=")
            _check_syntax(path, is_config=before in ("--config", "-c") or path != argument)
        with config_mistakes():
            self.config = parser.parse_args(args)


@contextmanager
def config_mistakes() -> Iterator[None]:
    """For parsing a config or making its objects, where a refused value is the user's to fix."""
    try:
        yield
    except UserError:
        raise
    except (ArgumentError, ValueError) as error:
        raise UserError(gist(error)) from error


def migrate_mixture(config: Namespace) -> None:
    """Bring up to date a mixture's config that version 0.1 saved, if its run is being resumed."""
    arguments, path = config.get("data.init_args"), Path(str(config.get("ckpt_path"))).expanduser()
    if isinstance(arguments, Namespace) and "sources" in arguments and path.is_file():
        with suppress(UserError):  # whoever loads the checkpoint will say what is wrong with it
            for name, value in migrated(arguments.as_dict(), read_checkpoint(path)).items():
                arguments[name] = value


def follow_model(data: object, config: Namespace) -> None:
    """Tell `data` what a Trainer would: the config's pretrained model, and its checkpoint."""
    if isinstance(data, LMDataModule):
        name = config.get("model.init_args.model")
        is_pretrained = isinstance(name, str | os.PathLike) and has_tokenizer(str(name))
        data._follow_tokenizer(str(name) if is_pretrained else None)
        data._follow_checkpoint(config.get("ckpt_path"))


def require(value: object, name: str, example: str) -> None:
    if value is None:
        raise UserError(f"The run has no {name}. Pass --config run.yaml, or {example}.")


def _check_syntax(path: str, is_config: bool) -> None:
    """jsonargparse would not say which file is at fault."""
    if path.endswith((".yaml", ".yml")) and os.path.isfile(path):
        try:
            with open(path, "rb") as file:
                content = yaml.compose(file, yaml.SafeLoader)
        except yaml.YAMLError as error:
            raise UserError(f"{path} is not valid YAML: {error}") from error
        if not isinstance(content, yaml.MappingNode) and is_config:
            raise UserError(f"{path} holds no settings. Give it keys such as model: and data:.")


AddArguments = Callable[[LightningArgumentParser], None]


@dataclass(frozen=True)
class RunConfig:
    """What a config describes.

    Attributes:
        trainer: The Trainer's arguments. An object among them is a dict with its `class_path`.
        model: The model's `class_path` and `init_args`, or nothing if it is not needed.
        args: The command's own arguments.
    """

    data: LightningDataModule
    callbacks: list[Callback]
    trainer: dict[str, Any]
    model: dict[str, Any]
    ckpt_path: str | None
    args: Namespace


def read_run(
    argv: list[str], command: str, description: str, add_arguments: AddArguments
) -> RunConfig:
    """Parse `argv`, apply `seed_everything`, and make the DataModule and the callbacks."""
    return _RunReader(argv, command, description, add_arguments).run


class _RunReader(ConfigCLI):
    def __init__(
        self, argv: list[str], command: str, description: str, add_arguments: AddArguments
    ) -> None:
        self._add_own_arguments = add_arguments
        parser_kwargs = {"prog": f"{PROGRAM} {command}", "description": description}
        super().__init__(
            argv, parser_kwargs=parser_kwargs, run=False, load_from_checkpoint_support=False
        )

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        # A saved config also holds the arguments of the Trainer's method that ran.
        taken: set[Any] = set()
        for method, skipped in self.subcommands().items():
            taken.update(parser.add_method_arguments(Trainer, method, skip=skipped | taken))
        before = {action.dest for action in parser._actions}
        self._add_own_arguments(parser)
        self._own = {action.dest for action in parser._actions} - before

    def parse_arguments(self, parser: LightningArgumentParser, args: ArgsType) -> None:
        assert isinstance(args, list)
        known = {action.dest.partition(".")[0] for action in parser._actions}
        args, self._lacks_model = narrowed(args, known - {*_OPTIMIZER_KEYS})
        super().parse_arguments(parser, args)

    def instantiate_classes(self) -> None:
        config = self.config
        require(config.get("data"), "data", "--data WikiTextDM")
        migrate_mixture(config)
        wanted = Namespace(data=config.data, trainer=Namespace(callbacks=config.trainer.callbacks))
        with config_mistakes():
            made = self.parser.instantiate(wanted)
        follow_model(made.data, config)
        kind = config.get("model.class_path") or "CausalLM"
        if self._lacks_model or not kind.endswith("CausalLM"):
            _require_tokenizer(made.data)
        values = config.as_dict()
        self.run = RunConfig(
            data=made.data,
            callbacks=_listed(made.trainer.callbacks),
            trainer=values["trainer"],
            model=values.get("model") or {},
            ckpt_path=config.ckpt_path and str(config.ckpt_path),
            args=Namespace({name: config.get(name) for name in self._own}),
        )


def _require_tokenizer(data: object) -> None:
    if not isinstance(data, LMDataModule) or data._named_tokenizer or data._tokens_of_edition_1:
        return
    if data._usual_tokenizer and not data._models_tokenizer:
        raise UserError(
            "The data names no tokenizer, so a fit takes that of your module's pretrained model, "
            "and this command does not build that module. Name the tokenizer in the config, or "
            f"pass --data.tokenizer NAME. With no such model it is {data._usual_tokenizer}."
        )


# Every config that a LightningCLI saves has these, so none of its other keys is a slip for one.
_SAVED_KEYS = ("seed_everything", "trainer", "data")
_OPTIMIZER_KEYS = ("optimizer", "lr_scheduler")
_NEEDED_CALLBACKS = (ScoringCallback, GradientAccumulationScheduler)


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
    is_saved = all(key in whole for key in _SAVED_KEYS)
    config = {}
    for key, value in whole.items():
        if (name := re.split("[.+]", str(key))[0]) in known:
            config[key] = value
        elif not is_saved and name not in _OPTIMIZER_KEYS:
            raise UserError(
                f"{path}: the key {key!r} is not known. Use {', '.join(_SAVED_KEYS)}, model and "
                "ckpt_path. Keys of your own are passed over if the first three are all there."
            )
    model = config.get("model")
    if isinstance(model, dict) and not _is_read(model, edits_model, is_saved):
        del config["model"]
    if unread := [str(key) for key in whole if key not in config]:
        log.info("Not read from %s: %s", printable(path), printable(", ".join(unread)))
    if isinstance(config.get("trainer"), dict):
        config["trainer"] = _needed_of_trainer(config["trainer"])
    return config


def _is_read(model: dict[str, Any], is_edited: bool, is_saved: bool) -> bool:
    """Whether it is meant as a `CausalLM`, or other arguments build on it."""
    if (name := model.get("class_path")) is not None:
        is_ours = name == "CausalLM" or str(name).startswith("lm_datamodules.")
        return is_ours or (is_edited and _find(name) is not None)
    keys, own = model.get("init_args") or model, inspect.signature(CausalLM).parameters
    return "model" in keys and (not is_saved or all(key in own for key in keys))


def _needed_of_trainer(whole: dict[str, Any]) -> dict[str, Any]:
    trainer = dict(whole)
    for key in ("logger", "profiler", "plugins"):
        if any(map(_cannot_import, _listed(trainer.get(key)))):
            del trainer[key]
    for key in ("callbacks", "callbacks+"):
        given = _listed(trainer.get(key))
        if len(kept := list(filter(_is_needed_callback, given))) < len(given):
            trainer[key] = kept
    strategy = trainer.get("strategy")
    if isinstance(strategy, dict) and _cannot_import(strategy):
        size = (strategy.get("init_args") or {}).get("data_parallel_size")
        parallel = {
            "class_path": "ModelParallelStrategy",
            "init_args": {"data_parallel_size": size},
        }
        trainer["strategy"] = "auto" if size is None else parallel
    return trainer


def _is_needed_callback(callback: Any) -> bool:
    if (found := _find(name := _name_of(callback))) is not None:
        return issubclass(found, _NEEDED_CALLBACKS) or found.__module__.startswith("lightning.")
    if _is_name(name) and ("." not in name or name.startswith("lm_datamodules.")):
        names = [one for one in dir(lm_datamodules) if one.endswith("Callback")]
        names += [one for one, _ in inspect.getmembers(callbacks, inspect.isclass)]
        check_choice("The callback's class_path", name, names)
    return not _cannot_import(callback)


def _cannot_import(spec: Any) -> bool:
    """Whether its module is missing here. Short names and ours are the parser's to check."""
    name = _name_of(spec)
    if not _is_name(name) or "." not in name or name.startswith("lm_datamodules.") or _find(name):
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
    with suppress(ImportError, AttributeError, ValueError):
        if _is_name(name) and "." in name and isinstance(found := resolve_name(name), type):
            return found
    return None


def _is_name(value: Any) -> bool:
    is_dotted = isinstance(value, str) and all(map(str.isidentifier, value.split(".")))
    return is_dotted and not os.path.isfile(value)


def _name_of(spec: Any) -> Any:
    return spec.get("class_path") if isinstance(spec, dict) else spec


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]
