"""Reading a Lightning checkpoint with no Trainer."""

from pathlib import Path
from typing import Any

import torch

from ..errors import MissingFileError, UserError
from ..loading.state import DataState

# Beside the weights of a sharded checkpoint, it holds everything else.
SHARDED_METADATA = "meta.pt"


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


def read_data_state(path: str) -> tuple[DataState, dict[str, Any]]:
    """Where a checkpoint stands in the data, and the checkpoint itself."""
    checkpoint = read_checkpoint(Path(path).expanduser())
    saved = next(filter(DataState.is_one, checkpoint.values()), None)
    if saved is None:
        raise UserError(
            f"{path} has no data state. Pass a checkpoint that a fit on this DataModule "
            "saved without save_weights_only."
        )
    return DataState.from_dict(saved), checkpoint
