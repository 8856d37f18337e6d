"""The `LightningCLI` under every command that reads a run's config."""

import os
from argparse import ArgumentError
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import pairwise
from pathlib import Path
from typing import Any

import yaml
from jsonargparse import Namespace, set_parsing_settings
from lightning.pytorch import LightningDataModule, LightningModule
from lightning.pytorch.cli import ArgsType, LightningArgumentParser, LightningCLI

import lm_datamodules

from ..corpora.mixture import migrated
from ..datamodule import LMDataModule
from ..errors import UserError
from ..model.causal_lm import CausalLM
from ..model.checkpoints import read_checkpoint
from ..model.vocabulary import has_tokenizer
from .mistakes import gist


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
