"""Perplexity during a Trainer's run."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor

from ..cache import cache_root
from ..corpora.c4 import C4DM
from ..corpora.mixture import MixtureDM
from ..errors import UserError, whole_number
from ..forward.models import LogitsFn, evaluating
from ..lightning_internals import call_in_strategy, patient_barrier
from ..reporting import log
from ..store import load_shared_tokenizer
from ..tokenization import Tokenizer, TokenizerLike
from .doubts import saved_at
from .evaluation import Evaluation, Scoring
from .result import PerplexityResults
from .scorer import Share, model_losses
from .slices import DEFAULT_SLICES, SliceLike


class PerplexityCallback(Callback):
    """Logs `perplexity/<slice>`, which `ModelCheckpoint` and `EarlyStopping` can monitor.

    It runs after each validation and test, or at the end of each epoch if there is no validation.
    It skips the sanity check. The ranks share the windows, and training goes on exactly as it
    would without the callback.

    Args:
        slices: What to score: names such as "wikitext", or `Slice`s.
        seq_len: The window length. None is the slice's own, or the model's context if shorter.
            For a model that states no context, the DataModule's `seq_len` stands in.
        max_windows: Score only each slice's first so many windows (pages, for
            "harness-wikitext").
        stride: Start a window every so many tokens, and score each token once, the tail too.
        every_n_steps: In `fit`, run after every so many optimizer steps instead.
        prefix: Keys are `<prefix>/<slice>`. Two callbacks that score one slice need two prefixes.
        batch_size: Windows in each forward pass, per device. It changes only the rounding.
        start_with_bos: Start every window with one unscored BOS, for a model that relies on it.
        tokenizer: None is the DataModule's.
        logits_fn: `logits_fn(lightning_module, input_ids)`, for a module whose forward needs more
            than the ids.
        cache_dir: None is the DataModule's, else the default cache.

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
    ) -> None:
        self._evaluation = Evaluation(
            slices, seq_len, max_windows, batch_size, start_with_bos, stride
        )
        self._every_n_steps = (
            None if every_n_steps is None else whole_number("every_n_steps", every_n_steps)
        )
        if not isinstance(prefix, str) or not prefix:
            raise UserError(f'prefix={prefix!r} is not valid. Pass a name such as "perplexity".')
        self._keys = {text.name: f"{prefix}/{text.name}" for text in self._evaluation.slices}
        self._tokenizer = tokenizer
        self._logits_fn = logits_fn
        self._cache_dir = cache_dir
        self._scoring: Scoring | None = None
        self._step_before_batch = 0
        self.results = PerplexityResults()

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Download and tokenize the slices, once on each node."""
        self._scoring = None
        if stage == "predict":
            return
        self._refuse_shared_keys(trainer)
        datamodule = getattr(trainer, "datamodule", None)
        if stage == "fit" and trainer.is_global_zero and "c4" in self._keys and _has_c4(datamodule):
            log.warning(
                'This run trains on C4, and the slice "c4" is text from C4\'s train split, so its '
                'perplexity may be too good. "gptq-c4" and "gptq-c4-new" are held out.'
            )
        # As with prepare_data, the other ranks wait with no timeout.
        with patient_barrier():
            if trainer.local_rank == 0:
                self._prepare(datamodule)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Free the windows."""
        self._scoring = None

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Refuse an unfit model before training. In `setup` it may not have been built yet."""
        self._ready(trainer, pl_module)
        model_losses(pl_module, self._logits_fn)

    def on_train_batch_start(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        """Note the step, since under accumulation not every batch moves it."""
        self._step_before_batch = trainer.global_step

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, *args: Any, **kwargs: Any
    ) -> None:
        """Run if `every_n_steps` is due."""
        if self._every_n_steps is None:
            return
        interval = min(self._every_n_steps, _dev_batches(trainer) or self._every_n_steps)
        if trainer.global_step // interval > self._step_before_batch // interval:
            metrics = self._run(trainer, pl_module)
            # `log` would drop the values of a step that log_every_n_steps does not divide.
            pl_module.log_dict(metrics, prog_bar=True, logger=False, on_step=True, on_epoch=False)
            for logger in trainer.loggers:
                logger.log_metrics(metrics, step=trainer.global_step - 1)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Run if no validation will."""
        is_empty = trainer.val_dataloaders is not None and not sum(trainer.num_val_batches)
        if self._every_n_steps is None and (not trainer.enable_validation or is_empty):
            self._run_and_log(trainer, pl_module)

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Run, except in the sanity check or where `every_n_steps` sets the pace."""
        goes_by_steps = self._every_n_steps is not None and trainer.state.fn == "fit"
        if not trainer.sanity_checking and not goes_by_steps:
            self._run_and_log(trainer, pl_module)

    def on_test_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Run."""
        self._run_and_log(trainer, pl_module)

    def _refuse_shared_keys(self, trainer: Trainer) -> None:
        for other in getattr(trainer, "callbacks", ()):
            if not isinstance(other, PerplexityCallback) or other is self:
                continue
            if shared := set(self._keys.values()) & set(other._keys.values()):
                raise UserError(
                    f"Two PerplexityCallbacks would both log {min(shared)}. Give one of them "
                    'another prefix, such as prefix="quick".'
                )

    def _prepare(self, datamodule: object) -> None:
        self._evaluation.prepare(*self._tokenizer_and_cache(datamodule), datamodule)

    def _tokenizer_and_cache(self, datamodule: object) -> tuple[Tokenizer, Path]:
        # A DataModule of the user's own may have a `tokenizer`.
        if (tokenizer := self._tokenizer) is None:
            own = getattr(datamodule, "tokenizer", None)
            tokenizer = getattr(datamodule, "_tokenizer", None) or own
        if tokenizer is None:
            raise UserError(
                "PerplexityCallback found no tokenizer on the Trainer's DataModule. Pass one, as "
                'in PerplexityCallback(tokenizer="openai-community/gpt2").'
            )
        cache = cache_root(self._cache_dir or getattr(datamodule, "cache_dir", None))
        return load_shared_tokenizer(tokenizer, cache), cache

    def _ready(self, trainer: Trainer, pl_module: LightningModule) -> Scoring:
        if self._scoring is None:
            datamodule = getattr(trainer, "datamodule", None)
            self._scoring = self._evaluation.scoring(
                pl_module, *self._tokenizer_and_cache(datamodule), datamodule
            )
        return self._scoring

    def _run(self, trainer: Trainer, pl_module: LightningModule) -> dict[str, float]:
        device, losses_of = trainer.strategy.root_device, model_losses(pl_module, self._logits_fn)

        def losses(inputs: Tensor, targets: Tensor) -> Tensor:
            with trainer.precision_plugin.forward_context():
                return call_in_strategy(trainer, losses_of, inputs, targets)

        # A model that is trained from scratch starts at chance. For any other, once is enough.
        is_trained = trainer.state.fn != "fit" or (not self.results and bool(saved_at(pl_module)))
        with evaluating(pl_module, device):
            self.results = self._ready(trainer, pl_module).run(
                losses,
                device,
                _share(trainer),
                max_batches=_dev_batches(trainer),
                show_progress=trainer.is_global_zero and trainer.progress_bar_callback is not None,
                is_trained=is_trained,
            )
        return {self._keys[name]: result.perplexity for name, result in self.results.items()}

    def _run_and_log(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # All ranks hold the same values. Lightning warns unless they are synced, and max is exact.
        metrics = self._run(trainer, pl_module)
        pl_module.log_dict(metrics, prog_bar=True, sync_dist=True, reduce_fx="max")


def _has_c4(data: object) -> bool:
    """Whether `data` is C4, or a mixture with C4 in it."""
    if not isinstance(data, MixtureDM):
        return isinstance(data, C4DM)
    sources = data.sources
    return any(map(_has_c4, sources.values() if isinstance(sources, Mapping) else sources))


def _dev_batches(trainer: Trainer) -> int | None:
    return int(getattr(trainer, "fast_dev_run", 0)) or None


def _share(trainer: Trainer) -> Share:
    """Tensor-parallel peers hold one model between them, so they take the same windows."""
    replicas = trainer.distributed_sampler_kwargs or {}
    ranks = replicas.get("num_replicas", 1)
    peers = trainer.world_size // ranks
    return Share(
        replicas.get("rank", 0),
        ranks,
        lambda sums: trainer.strategy.reduce(sums, reduce_op="sum") / peers,
    )
