"""Batches of prompts for `generate`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ..tokens import TokenStore
from ..tokens.prompt_store import prompt_and_target


@dataclass
class PromptBatches:
    # As `PredictionEncoder` wrote it.
    store: TokenStore
    pad: int

    def __call__(self, indexes: Sequence[int]) -> dict[str, Any]:
        """Padded on the left, since generation goes on from the last column."""
        prompts, targets = zip(*(prompt_and_target(self.store, n) for n in indexes), strict=True)
        lengths = np.array([len(prompt) for prompt in prompts])
        is_real = np.arange(lengths.max(), 0, -1) <= lengths[:, None]
        ids = np.full(is_real.shape, self.pad, np.int64)
        ids[is_real] = np.concatenate(prompts)
        return {
            "inputs": {
                "input_ids": torch.from_numpy(ids),
                "attention_mask": torch.from_numpy(is_real).long(),
            },
            "targets": list(targets),
        }
