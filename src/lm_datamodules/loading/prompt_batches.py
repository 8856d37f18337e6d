"""Batches of prompts for `generate`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray


@dataclass
class PromptBatches:
    prompts: list[NDArray[np.uint32]]
    targets: list[str]
    pad: int

    def __call__(self, indexes: Sequence[int]) -> dict[str, Any]:
        """Padded on the left, since generation goes on from the last column."""
        prompts = [self.prompts[index] for index in indexes]
        lengths = np.array([len(prompt) for prompt in prompts])
        is_real = np.arange(lengths.max(), 0, -1) <= lengths[:, None]
        ids = np.full(is_real.shape, self.pad, np.int64)
        ids[is_real] = np.concatenate(prompts)
        return {
            "inputs": {
                "input_ids": torch.from_numpy(ids),
                "attention_mask": torch.from_numpy(is_real).long(),
            },
            "targets": [self.targets[index] for index in indexes],
        }
