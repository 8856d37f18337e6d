"""The steps of an evaluation, common to `evaluate_perplexity` and the callback."""

import copy
import logging
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from ..errors import UserError, check_flags, whole_number
from ..loading.ranks import tell
from ..model.models import Model, check_model, context_length
from ..model.vocabulary import check_vocabulary
from ..tokenization import Tokenizer
from .breakdown import break_down
from .protocols import Cut, Protocol, Request, window_length
from .provenance import Provenance
from .reference import check_reference
from .result import PerplexityResult, PerplexityResults, Setting
from .scorer import LossFn, Share, score
from .slices import DEFAULT_SLICES, SLICES, Slice, SliceLike, as_slice


@dataclass(frozen=True)
class Scoring:
    """Windows that are ready to score."""

    cuts: list[tuple[Setting, Cut]]
    batch_size: int
    tokenizer: Tokenizer

    def run(
        self,
        losses_of: LossFn,
        device: torch.device,
        share: Share,
        provenance: Provenance,
        *,
        max_batches: int | None = None,
        show_progress: bool = True,
    ) -> PerplexityResults:
        """Score each slice. The caller puts the model in eval mode."""
        results = PerplexityResults()
        for setting, whole in self.cuts:
            windows = whole.windows.first(
                max_batches and max_batches * self.batch_size * share.ranks
            )
            scores = score(
                losses_of,
                windows,
                batch_size=self.batch_size,
                device=device,
                share=share,
                description=f"Perplexity on {setting.name}" if show_progress else None,
            )
            # Bytes and words are counted for whole pages only.
            scored = (
                whole
                if len(windows) == len(whole.windows)
                else replace(whole, windows=windows, bytes_and_words=None)
            )
            parts = break_down(scored, self.tokenizer, scores.by_position())
            results[setting.name] = result = PerplexityResult._from_scores(
                scores, setting, scored, parts, provenance, self.batch_size
            )
            _note_if_not_finite(result)
        return results


def _note_if_not_finite(result: PerplexityResult) -> None:
    if not math.isfinite(result.loss + (result.kl or 0) + (result.loss_difference or 0)):
        figure = "KL" if math.isfinite(result.loss) else "perplexity"
        tell(
            f'The {figure} on "{result.slice}" is {getattr(result, figure.lower())}: a model gave '
            "logits that are not finite. If it runs in float16, which overflows, use bfloat16 or "
            "float32. Otherwise its weights have diverged or are damaged.",
            logging.WARNING,
        )


class Evaluation:
    """What the user asked for, checked before any work is done."""

    def __init__(
        self,
        slices: SliceLike | Sequence[SliceLike],
        seq_len: int | None = None,
        max_windows: int | None = None,
        batch_size: int = 1,
        start_with_bos: bool = False,
        stride: int | None = None,
    ) -> None:
        listed = [slices] if isinstance(slices, str | Slice | Mapping) else slices
        self.slices = list(map(as_slice, listed))
        if not self.slices:
            raise UserError('slices is empty. Pass at least one, such as slices=["wikitext"].')
        self.seq_len = window_length(seq_len)
        self.max_windows = None if max_windows is None else whole_number("max_windows", max_windows)
        self.batch_size = whole_number("batch_size", batch_size)
        self.stride = None if stride is None else whole_number("stride", stride)
        self.start_with_bos = start_with_bos
        check_flags(self, "start_with_bos")
        for name, count in Counter(text.name for text in self.slices).items():
            if count > 1:
                raise UserError(f'slices has "{name}" {count} times. Give each its own name.')
            if self.stride and name in SLICES and not SLICES[name].slides:
                raise UserError(
                    f'"{name}" places its own windows, so it takes no stride. Score it apart, '
                    "with stride=None."
                )

    def held_out_from_c4(self) -> "Evaluation":
        """For a model that is trained on C4, whose train split the slice "c4" is taken from."""
        if self.slices == list(map(Slice, DEFAULT_SLICES)):
            changed = copy.copy(self)
            changed.slices = [Slice("gptq-c4-new") if s.name == "c4" else s for s in self.slices]
            return changed
        if any(text.name == "c4" for text in self.slices):
            raise UserError(
                'The model is trained on C4, and the slice "c4" is text from C4\'s train split. '
                'Score "gptq-c4-new" or "gptq-c4", which are held out.'
            )
        return self

    def prepare(self, tokenizer: Tokenizer, cache: Path, datamodule: object = None) -> None:
        """Fill the cache, for any window length. This needs no model."""
        for text in self.slices:
            text._protocol(datamodule).prepare(tokenizer, cache)

    def scoring(
        self,
        model: Model,
        tokenizer: Tokenizer,
        cache: Path,
        datamodule: object = None,
        reference: Model | None = None,
        reference_tokenizer: Tokenizer | None = None,
        allow_other_tokenizer: bool = False,
    ) -> Scoring:
        """Check the model and cut the windows."""
        check_model(model, self.seq_len)
        check_vocabulary(model, tokenizer, allow_other_tokenizer, cache)
        if reference is not None:
            check_reference(model, reference, tokenizer, reference_tokenizer, self.seq_len, cache)
        if self.start_with_bos and tokenizer.bos_id is None:
            raise UserError(
                f"Tokenizer {tokenizer.name} has no BOS token. Pass start_with_bos=False, or a "
                "tokenizer that has one."
            )
        context = context_length(model) or getattr(datamodule, "seq_len", None)
        if reference is not None and (limit := context_length(reference)):
            context = min(context or limit, limit)
        cuts = []
        for text in self.slices:
            protocol = text._protocol(datamodule)
            request = self._request(protocol, tokenizer, context)
            prepared = protocol.prepare(tokenizer, cache)
            setting = Setting(text.name, prepared.origin, request, tokenizer.name)
            cuts.append((setting, protocol.cut(prepared, tokenizer, request)))
        return Scoring(cuts, self.batch_size, tokenizer)

    def _request(self, protocol: Protocol, tokenizer: Tokenizer, context: int | None) -> Request:
        seq_len = self.seq_len or protocol.default_seq_len(context)
        if self.stride and self.stride > seq_len:
            raise UserError(
                f"stride={self.stride} is longer than the window of {seq_len} tokens, so it would "
                f"skip text. Pass stride={seq_len} or less."
            )
        if self.start_with_bos and not protocol.takes_bos:
            tell(f'"{protocol.name}" stays as published: start_with_bos does not apply to it.')
        bos = tokenizer.bos_id if self.start_with_bos and protocol.takes_bos else None
        return Request(seq_len, self.max_windows, self.stride, bos)
