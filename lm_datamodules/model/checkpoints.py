"""Reading a Lightning checkpoint with no Trainer, and finding the data's state in it."""

import pickle
import re
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from .. import lightning_internals as internals
from ..errors import MissingFileError, UserError
from ..loading.segments import Cursor, Segment
from ..loading.state import DataState

# Beside the weights of a sharded checkpoint, it holds everything else.
SHARDED_METADATA = "meta.pt"
_IN_AN_INDEX = re.compile(
    r"torch\.distributed\.checkpoint\.(metadata:\w+|filesystem:_StorageInfo)|pathlib[.\w]*:\w*Path"
    r"|torch:(Size|bool|(b?float|u?int|complex)\d\w*)|torch\.serialization:_get_layout"
)


def read_checkpoint(path: Path) -> dict[str, Any]:
    """Its tensors are mapped, so those that go unused are never read. No code in it runs."""
    file = path / SHARDED_METADATA if path.is_dir() else path
    if not file.is_file():
        raise MissingFileError(f"{file}: no such file. Pass the path of a checkpoint.")
    problem = (
        f"{file} is not a Lightning checkpoint that loads with weights_only=True. Check that it "
        "is whole, and that it holds only tensors and plain values."
    )
    try:
        checkpoint = torch.load(file, map_location="cpu", weights_only=True, mmap=True)
    except PermissionError as error:
        raise UserError(f"{file} cannot be read. Have its owner allow that.") from error
    except Exception as error:  # a damaged file can raise nearly anything
        raise UserError(problem) from error
    if not isinstance(checkpoint, dict) or "pytorch-lightning_version" not in checkpoint:
        raise UserError(problem)
    return checkpoint


def checkpoint_at(name: str) -> dict[str, Any] | None:
    """The checkpoint that a model's name stands for. None for a folder or a Hub name."""
    path = Path(name).expanduser()
    if not path.exists() and (name.startswith((".", "/", "~")) or path.suffix == ".ckpt"):
        raise MissingFileError(f"{name}: no such file or folder. Check the path.")
    is_one = path.is_file() or (path / SHARDED_METADATA).exists()
    return read_checkpoint(path) if is_one else None


def load_shards(folder: Path) -> dict[str, torch.Tensor]:
    """The whole weights of a sharded checkpoint, without the optimizer's state."""
    shards = import_module("torch.distributed.checkpoint")  # It takes a second.
    reader = shards.FileSystemReader(folder)
    try:
        with (folder / ".metadata").open("rb") as file:
            index = _IndexReader(file).load()
        vars(reader)["read_metadata"] = lambda *_, **__: index
        weights = {
            key: torch.empty(saved.size, dtype=saved.properties.dtype)
            for key, saved in index.state_dict_metadata.items()
            if key.startswith(("model.", "state_dict."))
        }
        shards.load(weights, storage_reader=reader, no_dist=True)
    except (Exception, shards.CheckpointException) as error:
        raise UserError(
            f"The shards in {folder} cannot be read. Check that those of all nodes are there."
        ) from error
    return {key.partition(".")[2]: weight for key, weight in weights.items()}


class _IndexReader(pickle.Unpickler):
    """PyTorch pickles the index of the shards. Only the plain types of an index are let in."""

    def find_class(self, module: str, name: str) -> Any:
        if not _IN_AN_INDEX.fullmatch(f"{module}:{name}"):
            raise pickle.UnpicklingError(f"{module}.{name} is no part of an index")
        return super().find_class(module, name)


def read_data_state(path: str) -> tuple[DataState, dict[str, Any]]:
    """Where a checkpoint stands in the data, and the checkpoint itself."""
    checkpoint = read_checkpoint(Path(path).expanduser())
    if (state := state_in(checkpoint)) is None:
        raise UserError(
            f"{path} has no data state. Pass a checkpoint that a fit on this DataModule "
            "saved without save_weights_only."
        )
    return state, checkpoint


def state_in(checkpoint: dict[str, Any]) -> DataState | None:
    """That of a DataModule of any class, or else of a loader that the Trainer was given alone."""
    for saved in filter(DataState.is_one, checkpoint.values()):
        return DataState.from_dict(saved)
    for saved in filter(DataState.is_one, internals.loader_states(checkpoint)):
        state = DataState.from_dict(saved)
        if (step := checkpoint["global_step"]) == state.cursor.step:
            return state
        # The loader took each batch for a step.
        cursor = state.cursor._replace(step=step)
        segments: list[Segment] = [replace(last, start=cursor) for last in state.epochs[-1:]]
        return DataState(state.order, cursor, segments, state.tokens_seen)
    return None


def resumed_epoch(cursor: Cursor, checkpoint: dict[str, Any]) -> tuple[int, int]:
    """The epoch in which a fit from this checkpoint starts, and the rows of it that are done."""
    # A skip, or `on_train_batch_start`, may have ended the epoch early.
    has_ended = cursor.epoch_rows and internals.epoch_has_ended(checkpoint)
    return (cursor.epoch + 1, 0) if has_ended else (cursor.epoch, cursor.epoch_rows)
