"""Reading a Lightning checkpoint with no Trainer."""

from pathlib import Path
from typing import Any

import torch

from ..errors import MissingFileError, UserError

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
