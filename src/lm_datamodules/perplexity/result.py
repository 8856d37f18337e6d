"""A perplexity, with what is needed to repeat it."""

import math
from dataclasses import dataclass
from typing import Self

import torch

from ..tokenization import Tokenizer
from .scorer import LossSums
from .slices import Slice
from .windows import Windows


@dataclass(frozen=True)
class PerplexityResult:
    """One slice's score.

    Attributes:
        slice: The slice's name.
        perplexity: exp of `loss`.
        loss: The mean negative log-probability of a target, in nats.
        loss_stderr: The standard error of `loss`, taking tokens as independent.
        tokens: How many targets were scored.
        windows: How many windows were scored.
        seq_len: The window length.
        start_with_bos: Whether every window started with an unscored BOS.
        repo: Where the text came from.
        tokenizer: The tokenizer's name.
        digest: 16 hex digits of the sha256 of the windows' ids, as little-endian int64.
    """

    slice: str
    perplexity: float
    loss: float
    loss_stderr: float
    tokens: int
    windows: int
    seq_len: int
    start_with_bos: bool
    repo: str
    tokenizer: str
    digest: str

    @classmethod
    def _from_sums(
        cls, sums: LossSums, text: Slice, windows: Windows, tokenizer: Tokenizer
    ) -> Self:
        count = windows.targets
        loss = sums.loss / count
        spread = max(sums.squares / count - loss * loss, 0.0)
        return cls(
            slice=text.name,
            # math.exp would raise on a model that has diverged.
            perplexity=torch.tensor(loss, dtype=torch.float64).exp().item(),
            loss=loss,
            loss_stderr=math.sqrt(spread / (count - 1)) if count > 1 else math.nan,
            tokens=count,
            windows=len(windows),
            seq_len=windows.seq_len,
            start_with_bos=windows.bos is not None,
            repo=text.repo,
            tokenizer=tokenizer.name,
            digest=windows.digest(),
        )
