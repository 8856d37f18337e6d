"""`fit`, `validate`, `test` and `predict`."""

import atexit
import json
import os
import signal
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch.distributed
from jsonargparse import Namespace
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import BasePredictionWriter
from lightning.pytorch.cli import ArgsType, LightningArgumentParser, SaveConfigCallback

from ..errors import UserError
from ..lightning_internals import checkpoint_being_loaded, wraps_weights
from ..loading.ranks import in_process_group
from ..model.checkpoints import read_checkpoint
from ..reporting import counted, log
from ..storage import NOT_SAVED, is_url, public_options, without_secrets
from . import PROGRAM
from .run_config import ConfigCLI, config_mistakes, follow_model, migrate_mixture, require

_VOCAB_SIZE = "model.init_args.vocab_size"
# The Trainer looks these up itself.
_CHECKPOINT_NAMES = ("best", "last", "hpc", "registry")


class _SaveWithoutSecrets(SaveConfigCallback):
    def __init__(self, parser: LightningArgumentParser, config: Namespace, **options: Any) -> None:
        super().__init__(parser, _scrubbed(config), **options)


def _scrubbed(value: Any) -> Any:
    if isinstance(value, Namespace):
        return Namespace(**_scrubbed(vars(value)))
    if isinstance(value, dict):
        return {
            name: public_options(one) if name == "storage_options" else _scrubbed(one)
            for name, one in value.items()
        }
    if isinstance(value, list):
        return NOT_SAVED if NOT_SAVED in (members := list(map(_scrubbed, value))) else members
    if is_url(value) and without_secrets(value) != value:
        # Without its query, it may name other data.
        return NOT_SAVED
    return without_secrets(value) if isinstance(value, str) else value


class TrainerCLI(ConfigCLI):
    """Runs the Trainer's method `command`."""

    def __init__(self, command: str, argv: list[str]) -> None:
        self._command = command
        # With no logger all commands share a folder, and the record of the fit must survive.
        saved = "config.yaml" if command == "fit" else f"{command}.yaml"
        super().__init__(
            [command, *argv],
            parser_kwargs={"prog": PROGRAM},
            save_config_callback=_SaveWithoutSecrets,
            save_config_kwargs={"config_filename": saved, "overwrite": True},
        )

    def subcommands(self) -> dict[str, set[str]]:  # type: ignore[override]
        # Each command's parser takes a while to build.
        return {self._command: super().subcommands()[self._command]}

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        self._command_parser = parser
        if self._command == "predict":
            parser.add_argument(
                "--output",
                type=str | None,
                help="The JSONL file to write. By default, predictions.jsonl in the log folder.",
            )

    def parse_arguments(self, parser: LightningArgumentParser, args: ArgsType) -> None:
        super().parse_arguments(parser, args)
        config = self.config[self._command]
        self._ckpt_path = config.ckpt_path
        path = str(config.ckpt_path or "")
        is_local = path and path.partition(":")[0] not in _CHECKPOINT_NAMES and "://" not in path
        # A folder is a sharded checkpoint, which only its strategy can read.
        if is_local and not os.path.isdir(path) and config.get("weights_only") is not False:
            read_checkpoint(Path(path).expanduser())
        # Hidden for now, or Lightning would put the checkpoint's model in place of the user's.
        if config.get("model") is not None:
            config.ckpt_path = None

    def before_instantiate_classes(self) -> None:
        config = self.config[self._command]
        config.ckpt_path = self._ckpt_path
        migrate_mixture(config)
        require(config.get("model"), "model", "--model.model EleutherAI/pythia-14m")
        if config.model.class_path.endswith(".CausalLM"):
            require(config.get("data"), "data", "--data WikiTextDM")
        # Linked only now, since the target of a link can no longer be given by hand.
        if config.get("data") and _VOCAB_SIZE in config and config[_VOCAB_SIZE] is None:
            size_of = partial(_vocab_size, config)
            self._command_parser.link_arguments("data", _VOCAB_SIZE, size_of, "instantiate")

    def instantiate_classes(self) -> None:
        with config_mistakes():
            super().instantiate_classes()

    def before_predict(self) -> None:
        self.trainer.callbacks.append(PredictionsFile(self.config.predict.output))  # type: ignore[attr-defined]

    def _run(self, **arguments: Any) -> None:
        try:
            getattr(self.trainer, self._command)(**arguments)
        except Exception as error:
            # The ranks that this process started would each go on to report the same failure.
            if (launcher := self.trainer.strategy.launcher) is not None and os.name == "posix":
                atexit.register(launcher.kill, signal.SIGKILL)
            if type(error) is ValueError and _has_refused_a_setting(self.trainer, self._ckpt_path):
                raise UserError(str(error).strip()) from error
            if type(error) is RuntimeError and (weight := _misfit(self.trainer)):
                raise UserError(
                    f"{self._ckpt_path} holds the weights of another model ({weight[:200]} does "
                    "not fit). Pass the config.yaml of its run."
                ) from error
            raise

    fit = validate = test = predict = _run


def _vocab_size(config: Namespace, data: Any) -> int | None:
    follow_model(data, config)
    return getattr(data, "vocab_size", None)


def _has_refused_a_setting(trainer: Trainer, ckpt_path: object) -> bool:
    """Whether the Trainer is in one of the states that it refuses with a plain ValueError."""
    if str(ckpt_path) in ("best", "hpc") and trainer.ckpt_path is None:
        return True
    interval = getattr(trainer, "val_check_interval", None)
    goes_by_epoch = trainer.check_val_every_n_epoch is not None and trainer.limit_val_batches > 0
    is_too_long = isinstance(interval, int) and interval > trainer.num_training_batches
    return goes_by_epoch and is_too_long


def _misfit(trainer: Trainer) -> str | None:
    """A weight on which the model and the checkpoint that it was loading differ."""
    saved = (checkpoint_being_loaded(trainer) or {}).get("state_dict")
    if saved is None or wraps_weights(trainer):
        return None
    own = trainer.lightning_module.state_dict()
    if trainer.lightning_module.strict_loading and (unmatched := own.keys() ^ saved.keys()):
        return str(min(unmatched))
    shared = (name for name in own if name in saved and hasattr(own[name], "shape"))
    return next((name for name in shared if own[name].shape != saved[name].shape), None)


# A line of the file, after what it is sorted by: its loader and its row.
_Line = tuple[int, int, str]


class PredictionsFile(BasePredictionWriter):
    """Writes the predictions of all ranks to one JSONL file, a row a line, in the data's order."""

    def __init__(self, path: str | None) -> None:
        super().__init__("batch")
        self._given_path = path
        self._lines: list[_Line] = []

    def on_predict_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        default = Path(trainer.log_dir or ".", "predictions.jsonl")
        self._path = Path(self._given_path or default).expanduser()
        # A path that cannot be written should fail before the work, not after it.
        if trainer.is_global_zero:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._path.open("a").close()

    def write_on_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        prediction: Any,
        batch_indices: Sequence[int] | None,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int,
    ) -> None:
        for row, record in _records(prediction, batch_indices or (), batch_idx):
            text = json.dumps(record, ensure_ascii=False, default=_plain)
            self._lines.append((dataloader_idx, row, text))

    def on_predict_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        shares = [self._lines] * trainer.world_size
        if in_process_group():
            torch.distributed.all_gather_object(shares, self._lines)
        if trainer.is_global_zero:
            lines = [f"{text}\n" for *_, text in sorted(line for part in shares for line in part)]
            self._path.write_text("".join(lines), encoding="utf-8")
            log.info("Wrote %s to %s", counted(len(lines), "prediction"), self._path)


def _records(prediction: Any, rows: Sequence[int], batch: int) -> list[tuple[int, dict[str, Any]]]:
    """A record for each row or, if the output does not have an item for each, one for the batch."""
    given = prediction if isinstance(prediction, Mapping) else {"prediction": prediction}
    columns = {name: values for name, values in given.items() if values is not None}
    if not rows or any(_length(values) != len(rows) for values in columns.values()):
        return [(rows[0] if rows else batch, {"batch": batch, **columns})]
    return [
        (row, {"row": row, **{name: values[place] for name, values in columns.items()}})
        for place, row in enumerate(rows)
    ]


def _length(values: Any) -> int | None:
    dimensions: int = getattr(values, "ndim", 0)
    return len(values) if dimensions or isinstance(values, list) else None


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)
