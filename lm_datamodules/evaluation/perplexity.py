"""Perplexity on slices of text, with no Trainer or during a run."""

import copy
import logging
import math
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from lightning.pytorch import LightningModule, Trainer

from ..errors import UserError, check_flags, whole_number
from ..lightning_internals import trainer_of
from ..loading.mixture import mixture_of
from ..loading.ranks import tell
from ..model.models import LogitsFn, Model
from ..tokenization import Tokenizer, TokenizerLike
from .callback import ScoringCallback
from .overlap import warn_of_overlap
from .protocols import Cut, Protocol, Request, window_length
from .result import PerplexityResult, PerplexityResults, result_of
from .scorer import Scorer, score, scorer_for
from .slices import DEFAULT_SLICES, SLICES, Slice, SliceLike, as_slice
from .texts import Origin

# With a reference, these fields are logged as `<prefix>/<slice>/<field>`.
_COMPARED = (
    "kl",
    "kl_median",
    "kl_p99",
    "kl_max",
    "top1_agreement",
    "loss_difference",
    "loss_difference_stderr",
)


def evaluate_perplexity(
    model: Model,
    tokenizer: TokenizerLike,
    slices: SliceLike | Sequence[SliceLike] = DEFAULT_SLICES,
    seq_len: int | None = None,
    max_windows: int | None = None,
    *,
    stride: int | None = None,
    batch_size: int = 1,
    start_with_bos: bool = False,
    logits_fn: LogitsFn | None = None,
    device: str | torch.device | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    reference: str | os.PathLike[str] | Model | None = None,
    reference_tokenizer: TokenizerLike | None = None,
    allow_other_tokenizer: bool = False,
) -> PerplexityResults:
    """Score a model in this process, and return a dict of results by slice.

    The model's modes and the random number generators are left as they were.

    Args:
        model: A Transformers model, a LightningModule around one, or any module or function that
            maps token ids to logits: bare, in a tuple or as `.logits`.
        tokenizer: A Hub name, a folder, a `tokenizer.json`, a tokenizer object or "byte".
        slices: What to score: names such as "wikitext", or `Slice`s.
        seq_len: The window length. None is the slice's own, or the model's context if shorter.
        max_windows: Score only each slice's first so many windows (pages, for
            "harness-wikitext").
        stride: Start a window every so many tokens, and score each token once, the tail too.
        batch_size: Windows in each forward pass. It changes the result only by rounding.
        start_with_bos: Start every window with one unscored BOS, for a model that relies on it.
        logits_fn: `logits_fn(model, input_ids)`, for a model that needs more than the ids.
        device: Where the ids go. None is where the model's weights are. The model is not moved.
        cache_dir: Where tokens are kept. None is `$LM_DATAMODULES_CACHE`, else the user's cache.
        reference: A second model to score on the same windows, for `kl`, `top1_agreement` and
            `loss_difference`. It runs on its own device, and `logits_fn` is used for it too. A
            Hub name, a folder or a checkpoint is loaded in fp32, and runs on the model's device.
        reference_tokenizer: The reference's tokenizer, to check that it gives the same ids. None
            is the one saved with the reference, if there is one.
        allow_other_tokenizer: Take a tokenizer that gives a pretrained model's ids other meanings.
    """
    evaluation = Evaluation(slices, seq_len, max_windows, batch_size, start_with_bos, stride)
    if isinstance(model, LightningModule) and has_c4(
        getattr(trainer_of(model), "datamodule", None)
    ):
        evaluation = evaluation.held_out_from_c4()
    scorer = scorer_for(
        model,
        tokenizer,
        cache_dir,
        reference,
        reference_tokenizer,
        seq_len=evaluation.seq_len,
        logits_fn=logits_fn,
        allow_other_tokenizer=allow_other_tokenizer,
        device=device,
    )
    return evaluation.run(scorer, evaluation.cut(scorer))


class PerplexityCallback(ScoringCallback):
    """Logs `perplexity/<slice>`, which `ModelCheckpoint` and `EarlyStopping` can monitor.

    It runs after each validation and test, or at the end of each epoch if there is no validation.
    A fresh run also gives its loggers a value before the first step, so that forgetting shows.
    It skips the sanity check. The ranks share the windows, and training goes on exactly as it
    would without the callback. Under weight averaging, it scores the averaged weights.

    Args:
        slices: What to score: names such as "wikitext", or `Slice`s. For a run on C4, the default
            has "gptq-c4-new", which is held out, in place of "c4".
        seq_len: The window length. None is the slice's own, or the model's context if shorter.
            For a model that states no context, the DataModule's `seq_len` stands in.
        max_windows: Score only each slice's first so many windows (pages, for
            "harness-wikitext").
        stride: Start a window every so many tokens, and score each token once, the tail too.
        every_n_steps: In `fit`, run after every so many optimizer steps instead, and also
            whenever a callback that monitors a score is about to read it.
        prefix: Keys are `<prefix>/<slice>`. Two callbacks that score one slice need two prefixes.
        batch_size: Windows in each forward pass, per device. It changes only the rounding.
        start_with_bos: Start every window with one unscored BOS, for a model that relies on it.
        tokenizer: None is the DataModule's.
        logits_fn: `logits_fn(lightning_module, input_ids)`, for a module whose forward needs more
            than the ids.
        cache_dir: None is the DataModule's, else the default cache.
        reference: A frozen model to compare with, its Hub name, folder or checkpoint, or "start"
            for the weights that training started from. This logs `<prefix>/<slice>/kl` and the
            like. It is never in the optimizer or a checkpoint. `logits_fn` is only for "start".
        reference_tokenizer: The reference's tokenizer, to check that it gives the same ids. None
            is the one saved with the reference, if there is one.
        reference_device: Where a reference that is on the CPU goes while it is scored. None is
            the Trainer's device.
        check_overlap: Scan the training tokens for the slices first, and warn of what is found.
        allow_other_tokenizer: Take a tokenizer that gives a pretrained model's ids other meanings.
            The DataModule's keyword allows it too.

    Attributes:
        results: The latest result for each slice, by name.
    """

    def __init__(
        self,
        slices: SliceLike | Sequence[SliceLike] = DEFAULT_SLICES,
        seq_len: int | None = None,
        max_windows: int | None = None,
        *,
        stride: int | None = None,
        every_n_steps: int | None = None,
        prefix: str = "perplexity",
        batch_size: int = 1,
        start_with_bos: bool = False,
        tokenizer: TokenizerLike | None = None,
        logits_fn: LogitsFn | None = None,
        cache_dir: str | Path | None = None,
        reference: str | Path | Model | None = None,
        reference_tokenizer: TokenizerLike | None = None,
        reference_device: str | None = None,
        check_overlap: bool = False,
        allow_other_tokenizer: bool = False,
    ) -> None:
        self._asked = self._evaluation = Evaluation(
            slices, seq_len, max_windows, batch_size, start_with_bos, stride
        )
        super().__init__(
            seq_len=self._asked.seq_len,
            every_n_steps=every_n_steps,
            prefix=prefix,
            tokenizer=tokenizer,
            logits_fn=logits_fn,
            cache_dir=cache_dir,
            reference=reference,
            reference_tokenizer=reference_tokenizer,
            reference_device=reference_device,
            allow_other_tokenizer=allow_other_tokenizer,
        )
        self.check_overlap = check_overlap
        check_flags(self, "check_overlap")
        self._cuts: list[tuple[Origin, Cut]] = []
        self._names = [text.name for text in self._asked.slices]
        self.results = PerplexityResults()

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Download and tokenize the slices, once on each node."""
        if stage != "predict":
            self._choose_slices(getattr(trainer, "datamodule", None))
        super().setup(trainer, pl_module, stage)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Free the windows."""
        super().teardown(trainer, pl_module, stage)
        self._cuts = []

    def prepare(self, datamodule: object) -> None:
        """Download and tokenize the slices. This takes no model and no Trainer."""
        self._choose_slices(datamodule)
        self._evaluation.prepare(*self._tokenizer_and_cache(datamodule), datamodule)

    def _choose_slices(self, datamodule: object) -> None:
        self._evaluation = self._asked.held_out_from_c4() if has_c4(datamodule) else self._asked
        self._names = [name for text in self._evaluation.slices for name in text._names(datamodule)]

    def _prepare_node(self, trainer: Trainer) -> None:
        self.prepare(data := getattr(trainer, "datamodule", None))
        if self.check_overlap and trainer.is_global_zero:
            asked, (tokenizer, cache) = self._evaluation, self._tokenizer_and_cache(data)
            warn_of_overlap(data, asked.slices, tokenizer, cache, asked.seq_len, asked.max_windows)

    def _keys(self) -> dict[str, bool]:
        main = [f"{self._prefix}/{name}" for name in self._names]
        others = {f"{key}/{field}": False for key in main for field in _COMPARED}
        return others | dict.fromkeys(main, True)

    def _start_scoring(self, scorer: Scorer, datamodule: object) -> None:
        self._cuts = self._evaluation.cut(scorer, datamodule)

    def _score(self, scorer: Scorer, max_batches: int | None) -> dict[str, float]:
        self.results = self._evaluation.run(scorer, self._cuts, max_batches)
        metrics = {name: result.perplexity for name, result in self.results.items()} | {
            f"{name}/{field}": value
            for name, result in self.results.items()
            for field in _COMPARED
            if (value := getattr(result, field)) is not None
        }
        return {f"{self._prefix}/{key}": value for key, value in metrics.items()}


class Evaluation:
    """Which slices to score and how to cut them, checked before any work is done."""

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
        for name in (text.protocol or text.name for text in self.slices):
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

    def cut(self, scorer: Scorer, datamodule: object = None) -> list[tuple[Origin, Cut]]:
        """Each slice's windows, for this model."""
        tokenizer, cuts = scorer.tokenizer, []
        if self.start_with_bos and tokenizer.bos_id is None:
            raise UserError(
                f"Tokenizer {tokenizer.name} has no BOS token. Pass start_with_bos=False, or a "
                "tokenizer that has one."
            )
        for text in self.slices:
            protocol = text._protocol(datamodule)
            request = self._request(protocol, tokenizer, scorer.context)
            prepared = protocol.prepare(tokenizer, scorer.cache)
            cuts.append((prepared.origin, protocol.cut(prepared, tokenizer, request)))
        return cuts

    def run(
        self, scorer: Scorer, cuts: list[tuple[Origin, Cut]], max_batches: int | None = None
    ) -> PerplexityResults:
        """Score each slice, or the first `max_batches` batches of each rank."""
        results, size, share = PerplexityResults(), self.batch_size, scorer.share
        asked = {"stride": self.stride, "max_windows": self.max_windows, "batch_size": size}
        with scorer.running() as losses_of:
            for text, (origin, cut) in zip(self.slices, cuts, strict=True):
                cut = cut.first(max_batches * size * share.ranks if max_batches else None)
                parts = {f"{text.name}/{n}": one for n, one in cut.sources.items()} or {
                    text.name: cut
                }
                scores = {}
                for name, part in parts.items():
                    title = f"Perplexity on {name}" if scorer.shows_progress else None
                    scores[name] = score(losses_of, part.windows, size, scorer.device, share, title)
                if counted := [f"{text.name}/{n}" for n in cut.sources if n not in cut.apart]:
                    scores[text.name] = np.hstack([scores[name] for name in counted])
                fields = asked | origin._asdict() | scorer.provenance()
                for name, part in ({text.name: cut} | parts).items():
                    named = fields | {"slice": name}
                    results[name] = result_of(scores[name], part, scorer.tokenizer, named)
                _note_if_not_finite(results[text.name])
        return results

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
        return Request(seq_len, self.max_windows, self.stride, bos, context)


def _note_if_not_finite(result: PerplexityResult) -> None:
    if not math.isfinite(result.loss + (result.kl or 0) + (result.loss_difference or 0)):
        figure = "KL" if math.isfinite(result.loss) else "perplexity"
        tell(
            f'The {figure} on "{result.slice}" is {getattr(result, figure.lower())}: a model gave '
            "logits that are not finite. If it runs in float16, which overflows, use bfloat16 or "
            "float32. Otherwise its weights have diverged or are damaged.",
            logging.WARNING,
        )


def has_c4(data: object) -> bool:
    """Whether `data` is C4, or a mixture that trains on it."""
    if (mixture := mixture_of(data)) is None:
        return False
    trained = (one for name, one in mixture.sources.items() if name not in mixture.evaluated_only)
    return any(hasattr(source.corpus.corpus, "is_c4") for source in trained)
