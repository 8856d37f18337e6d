"""`fit`, `validate`, `test` and `predict`."""

import atexit
import os
import signal
from pathlib import Path

from lightning.pytorch import Trainer
from lightning.pytorch.cli import LightningArgumentParser

from ..errors import UserError
from .base import ConfigCLI, config_mistakes, require
from .checkpoints import read_checkpoint
from .mistakes import PROGRAM
from .predictions import PredictionsFile

_VOCAB_SIZE = "model.init_args.vocab_size"
# The Trainer looks these up itself.
_CHECKPOINT_NAMES = ("best", "last", "hpc", "registry")


class TrainerCLI(ConfigCLI):
    """Runs the Trainer's method `command`."""

    def __init__(self, command: str, argv: list[str]) -> None:
        self._command = command
        # With no logger all commands share a folder, and the record of the fit must survive.
        saved = "config.yaml" if command == "fit" else f"{command}.yaml"
        super().__init__(
            [command, *argv],
            parser_kwargs={"prog": PROGRAM},
            save_config_kwargs={"config_filename": saved, "overwrite": True},
        )

    def subcommands(self) -> dict[str, set[str]]:  # type: ignore[override]
        # Each command's parser takes a while to build.
        return {self._command: super().subcommands()[self._command]}

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        if self._command == "predict":
            parser.add_argument(
                "--output",
                type=str | None,
                help="The JSONL file to write. By default, predictions.jsonl in the log folder.",
            )

    def before_instantiate_classes(self) -> None:
        config = self.config[self._command]
        require(config.get("model"), "model", "--model.model EleutherAI/pythia-14m")
        if config.model.class_path.endswith(".CausalLM"):
            require(config.get("data"), "data", "--data WikiTextDM")
        # Linked only now, since the target of a link can no longer be given by hand.
        if config.get("data") and _VOCAB_SIZE in config and config[_VOCAB_SIZE] is None:
            parser = self._parser(self._command)
            parser.link_arguments("data.vocab_size", _VOCAB_SIZE, apply_on="instantiate")

    def instantiate_classes(self) -> None:
        with config_mistakes():
            super().instantiate_classes()

    def before_predict(self) -> None:
        self.trainer.callbacks.append(PredictionsFile(self.config.predict.output))  # type: ignore[attr-defined]

    def _parse_ckpt_path(self) -> None:
        """The checkpoint says what the model is only if the user has not."""
        config = self.config[self._command]
        path = str(config.ckpt_path or "")
        is_local = path and path.partition(":")[0] not in _CHECKPOINT_NAMES and "://" not in path
        # A folder is a sharded checkpoint, which only its strategy can read.
        if is_local and not os.path.isdir(path) and config.get("weights_only") is not False:
            read_checkpoint(Path(path).expanduser())
        if config.get("model") is None:
            with config_mistakes():
                super()._parse_ckpt_path()

    def _run_subcommand(self, subcommand: str) -> None:
        try:
            super()._run_subcommand(subcommand)
        except Exception as error:
            _stop_other_ranks_at_exit(self.trainer)
            if "in loading state_dict for" not in str(error):
                raise
            raise UserError(
                f"{self.config[subcommand].ckpt_path} holds the weights of another model "
                f"({str(error).splitlines()[1].strip()[:200]}). Pass the config.yaml of its run."
            ) from error


def _stop_other_ranks_at_exit(trainer: Trainer) -> None:
    """Those that this process started would each go on to report the same failure."""
    if trainer.strategy.launcher is not None and os.name == "posix":
        atexit.register(trainer.strategy.launcher.kill, signal.SIGKILL)
