"""A run's config, read as `fit` reads it, for commands that need no model and no Trainer."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from jsonargparse import Namespace
from lightning.pytorch import Callback, LightningDataModule, Trainer
from lightning.pytorch.cli import ArgsType, LightningArgumentParser

from ..datamodule import LMDataModule
from ..errors import UserError
from .base import ConfigCLI, config_mistakes, follow_model, migrate_mixture, require
from .mistakes import PROGRAM
from .own_config import narrowed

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
        args, self._lacks_model = narrowed(args, known - {"optimizer", "lr_scheduler"})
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
        callbacks = made.trainer.callbacks or []
        values = config.as_dict()
        self.run = RunConfig(
            data=made.data,
            callbacks=callbacks if isinstance(callbacks, list) else [callbacks],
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
