"""The two batch formats. No two tensors of a batch share memory."""

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias
from weakref import WeakSet

import numpy as np
import torch
from numpy.typing import NDArray

from ..errors import UserError
from .token_rows import TokenRows

Batch: TypeAlias = dict[str, Any] | tuple[torch.Tensor, ...]
IGNORED = -100
# Whatever in this process tells FlashAttention where documents end.
flash_guards: WeakSet[Any] = WeakSet()


def hf_batch(rows: TokenRows) -> Batch:
    batch: dict[str, Any] = {
        "input_ids": torch.from_numpy(rows.tokens),
        "labels": torch.from_numpy(_labels(rows.tokens, rows.is_target)),
    }
    if rows.positions is not None:
        # Transformers isolates documents only without an attention mask and without a cache.
        batch |= {"position_ids": torch.from_numpy(rows.positions), "use_cache": False}
        return refuse_flash_leak(batch)
    mask = np.empty_like(rows.tokens)
    mask[:] = 1 if rows.is_real is None else rows.is_real
    batch["attention_mask"] = torch.from_numpy(mask)
    return batch


def xy_batch(rows: TokenRows) -> Batch:
    is_target = None if rows.is_target is None else rows.is_target[:, 1:]
    arrays = [rows.tokens[:, :-1].copy(), _labels(rows.tokens[:, 1:], is_target)]
    if rows.positions is not None:
        arrays.append(rows.positions[:, :-1].copy())
    return refuse_flash_leak(tuple(map(torch.from_numpy, arrays)))


FORMATS: dict[str, Callable[[TokenRows], Batch]] = {"hf": hf_batch, "xy": xy_batch}


def rows_of(batch: Batch) -> list[Batch]:
    """Each row of a batch, without what is not a tensor."""
    if isinstance(batch, tuple):
        return list(zip(*batch, strict=True))
    tensors = {key: value for key, value in batch.items() if isinstance(value, torch.Tensor)}
    return [dict(zip(tensors, row, strict=True)) for row in zip(*tensors.values(), strict=True)]


def collate(rows: Sequence[Any], pad: int) -> Batch:
    """Rows of either format as a batch, padded as our own loaders pad."""
    if not isinstance(rows[0], Mapping):
        columns = zip(*rows, strict=True)
        return refuse_flash_leak(tuple(map(_stacked, columns, (pad, IGNORED, None))))
    fills = {"input_ids": pad, "labels": IGNORED, "position_ids": None}
    batch = {key: _stacked([row[key] for row in rows], fills.get(key, 0)) for key in rows[0]}
    return refuse_flash_leak({"use_cache": False, **batch} if "position_ids" in batch else batch)


def _stacked(rows: Sequence[torch.Tensor], fill: int | None) -> torch.Tensor:
    """With no `fill`, the padding counts from 0, as the positions of a document of its own."""
    width = max(row.numel() for row in rows)

    def padded(row: torch.Tensor) -> torch.Tensor:
        gap = width - row.numel()
        padding = torch.arange(gap) if fill is None else row.new_full((gap,), fill)
        return torch.cat([row, padding]) if gap else row

    return torch.stack([*map(padded, rows)])


def positions_of(batch: object) -> torch.Tensor | None:
    """The positions in a batch of either format, if it isolates documents."""
    found = None
    if isinstance(batch, Mapping):
        found = batch.get("position_ids")
    elif isinstance(batch, tuple | list) and len(batch) == 3:
        found = batch[2]
    return found if isinstance(found, torch.Tensor) else None


def refuse_flash_leak(batch: Batch) -> Batch:
    """`batch`, unless a model that we were never shown is about to let its documents leak."""
    # Transformers loads the kernels when a model that uses them is made.
    flash = sys.modules.get("transformers.modeling_flash_attention_utils")
    if getattr(flash, "_loaded_implementation", None) and not flash_guards:
        positions = positions_of(batch)
        if positions is not None and len(positions) > 1:
            raise UserError(
                "With FlashAttention, documents leak into each other in a batch of several rows. "
                "Call lm_datamodules.keep_documents_apart(model) first, or give the Trainer "
                "the DataModule itself."
            )
    return batch


def _labels(tokens: NDArray[np.int64], is_target: NDArray[np.bool_] | None) -> NDArray[np.int64]:
    # Not copy(): malloc puts the copy 16 bytes further into its page than the original, which
    # makes memcpy some 15 times slower on AMD processors.
    labels: NDArray[np.int64] = np.positive(tokens)
    if is_target is not None:
        np.copyto(labels, IGNORED, where=~is_target)
    return labels
