"""The steps of an evaluation, common to `evaluate_perplexity` and the callback."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from ..errors import UserError, whole_number
from ..tokenization import Tokenizer
from .models import Model, check_model, context_length
from .result import PerplexityResult
from .scorer import LossFn, Share, score
from .slices import Slice, find_slice, window_length
from .windows import Windows


@dataclass(frozen=True)
class Plan:
    """Windows that are ready to score."""

    windows: dict[Slice, Windows]
    tokenizer: Tokenizer
    batch_size: int

    def run(
        self,
        losses_of: LossFn,
        device: torch.device,
        share: Share,
        *,
        max_batches: int | None = None,
        show_progress: bool = True,
    ) -> dict[str, PerplexityResult]:
        """Score each slice. The caller puts the model in eval mode."""
        results = {}
        for text, windows in self.windows.items():
            windows = windows.first(max_batches and max_batches * self.batch_size * share.ranks)
            sums = score(
                losses_of,
                windows,
                batch_size=self.batch_size,
                device=device,
                share=share,
                description=f"Perplexity on {text.name}" if show_progress else None,
            )
            results[text.name] = PerplexityResult._from_sums(sums, text, windows, self.tokenizer)
        return results


class Evaluation:
    """What the user asked for, checked before any work is done."""

    def __init__(
        self,
        slices: str | Sequence[str],
        seq_len: int | None,
        max_windows: int | None,
        batch_size: int,
        start_with_bos: bool,
    ) -> None:
        self.slices = [
            find_slice(name) for name in ([slices] if isinstance(slices, str) else slices)
        ]
        if not self.slices:
            raise UserError('slices is empty. Pass at least one, such as slices=["wikitext"].')
        self.seq_len = window_length(seq_len)
        self.max_windows = None if max_windows is None else whole_number("max_windows", max_windows)
        self.batch_size = whole_number("batch_size", batch_size)
        self.start_with_bos = start_with_bos

    def prepare(self, tokenizer: Tokenizer, cache: Path) -> None:
        """Fill the cache. This needs no model."""
        for text in self.slices:
            text.prepare(tokenizer, cache)

    def plan(
        self, model: Model, tokenizer: Tokenizer, cache: Path, assumed_context: int | None = None
    ) -> Plan:
        """Check the model and cut the windows. `assumed_context` is for one that states none."""
        check_model(model, vocab_size=tokenizer.vocab_size, seq_len=self.seq_len)
        if self.start_with_bos and tokenizer.bos_id is None:
            raise UserError(
                f"Tokenizer {tokenizer.name} has no BOS token. Pass start_with_bos=False, or a "
                "tokenizer that has one."
            )
        bos = tokenizer.bos_id if self.start_with_bos else None
        context = context_length(model) or assumed_context
        windows = {}
        for text in self.slices:
            seq_len = self.seq_len or min(text.seq_len, context or text.seq_len)
            store = text.prepare(tokenizer, cache)
            windows[text] = text.windows(store, seq_len, bos).first(self.max_windows)
        return Plan(windows, tokenizer, self.batch_size)
