"""Scoring during a Trainer's run: when it happens, on which weights, and how it is logged."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Literal

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint, WeightAveraging

from .. import lightning_internals as internals
from ..cache import cache_root
from ..errors import UserError, check_flags, whole_number
from ..loading.mixture import mixture_of
from ..model.models import LogitsFn, Model, submodules
from ..tokenization import Tokenizer, TokenizerLike
from ..tokens import load_shared_tokenizer
from .reference import Reference, StartingWeights, Teacher
from .scorer import Scorer

Moment = Literal["batch", "validation", "epoch"]


class ScoringCallback(Callback, ABC):
    """The base of callbacks that score the module. `PerplexityCallback` describes the arguments.

    A subclass says which keys it logs, fills the cache in `prepare`, and computes in `_score`.
    """

    def __init__(
        self,
        *,
        seq_len: int | None,
        prefix: str,
        every_n_steps: int | None = None,
        tokenizer: TokenizerLike | None = None,
        logits_fn: LogitsFn | None = None,
        cache_dir: str | Path | None = None,
        reference: str | Path | Model | None = None,
        reference_tokenizer: TokenizerLike | None = None,
        reference_device: str | None = None,
        allow_other_tokenizer: bool = False,
    ) -> None:
        self._every_n_steps = (
            None if every_n_steps is None else whole_number("every_n_steps", every_n_steps)
        )
        if not isinstance(prefix, str) or not prefix:
            raise UserError(f'prefix={prefix!r} is not valid. Pass a name such as "perplexity".')
        self._seq_len, self._prefix, self._logits_fn = seq_len, prefix, logits_fn
        self._tokenizer, self._cache_dir = tokenizer, cache_dir
        self.allow_other_tokenizer = allow_other_tokenizer
        check_flags(self, "allow_other_tokenizer")
        self._start = StartingWeights(logits_fn) if reference == "start" else None
        self._teacher = None
        if reference is not None and not self._start:
            self._teacher = Teacher(reference, reference_tokenizer, reference_device)
        elif (reference_tokenizer, reference_device) != (None, None):
            raise UserError(
                "reference_tokenizer and reference_device are for a second model. Pass one as "
                "reference=, or leave them out."
            )
        self._scorer: Scorer | None = None
        self._step_before_batch = 0
        # Only in a fit that goes by `every_n_steps`.
        self._monitors: _Monitors | None = None
        self._latest: tuple[int, dict[str, float]] | None = None
        # Of the validation or test that is under way.
        self._pending: dict[str, float] | None = None

    @abstractmethod
    def _keys(self) -> dict[str, bool]:
        """Every key that may be logged, and whether the progress bar shows it."""

    @abstractmethod
    def prepare(self, datamodule: object) -> None:
        """Download and tokenize all that scoring needs. This takes no model and no Trainer."""

    @abstractmethod
    def _start_scoring(self, scorer: Scorer, datamodule: object) -> None:
        """Read what `prepare` cached, once a run and on every rank."""

    @abstractmethod
    def _score(self, scorer: Scorer, max_batches: int | None) -> dict[str, float]:
        """The values to log, the same on every rank."""

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Download and tokenize, once on each node."""
        self._scorer = self._monitors = self._latest = None
        if stage == "predict":
            return
        for other in getattr(trainer, "callbacks", ()):
            is_rival = isinstance(other, ScoringCallback) and other is not self
            if is_rival and (shared := self._keys().keys() & other._keys().keys()):
                raise UserError(
                    f"Two {type(self).__name__}s would both log {min(shared)}. Give one of them "
                    'another prefix, such as prefix="quick".'
                )
        if self._start:
            self._start.before_loading(pl_module)
        # As with prepare_data, the other ranks wait with no timeout.
        with internals.patient_barrier():
            if trainer.local_rank == 0:
                self._prepare_node(trainer)

    def _prepare_node(self, trainer: Trainer) -> None:
        self.prepare(getattr(trainer, "datamodule", None))

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Put the monitoring callbacks back as they were."""
        if self._monitors:
            self._monitors.release()
        self._scorer = self._monitors = None

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        """Note a digest of the starting weights, if they are the reference."""
        if self._start:
            self._start.save(checkpoint)

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        """Read that digest."""
        if self._start:
            self._start.load(checkpoint)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Refuse an unfit model before training. In `setup` it may not have been built yet."""
        self._ready(trainer, pl_module)
        if self._every_n_steps is not None:
            self._monitors = _Monitors(trainer, self._keys())

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Log the baseline. No monitor sees it, since no checkpoint could have these weights."""
        if trainer.loggers and not trainer.global_step and trainer.ckpt_path is None:
            metrics = self._score(self._ready(trainer, pl_module), _dev_batches(trainer))
            for logger in trainer.loggers:
                logger.log_metrics(metrics, step=0)

    def on_train_batch_start(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        """Note the step, since under accumulation not every batch moves it."""
        self._step_before_batch = trainer.global_step

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, *args: Any, **kwargs: Any
    ) -> None:
        """Run if `every_n_steps` is due, or a checkpoint is."""
        if self._every_n_steps is None or self._monitors is None:
            return
        interval = min(self._every_n_steps, _dev_batches(trainer) or self._every_n_steps)
        is_due = trainer.global_step // interval > self._step_before_batch // interval
        if is_due or self._monitors.will_read(trainer, "batch"):
            metrics = self._of_this_step(trainer, pl_module)
            self._log(pl_module, metrics, logger=False, on_step=True, on_epoch=False)
        if is_due:
            self._monitors.check_for_a_stop(trainer)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Run if no validation will."""
        if _average_the_epoch(trainer, pl_module):
            self._latest = None
        if self._monitors:
            self._monitors.mute_at_epoch_end(trainer)
        if self._monitors or not _has_validation(trainer):
            self._log_at_end(pl_module, self._scores_at(trainer, pl_module, "epoch"))

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Start with no score."""
        self._pending = None

    def on_validation_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, *args: Any, **kwargs: Any
    ) -> None:
        """Run at the first batch. By the end, another callback may have swapped the weights."""
        if self._pending is None and not trainer.sanity_checking:
            self._pending = self._scores_at(trainer, pl_module, "validation")

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Log the scores."""
        self.on_validation_batch_start(trainer, pl_module)  # There may have been no batch.
        self._log_at_end(pl_module, self._pending or {})

    on_test_start = on_validation_start
    on_test_batch_start = on_validation_batch_start
    on_test_epoch_end = on_validation_epoch_end

    def _tokenizer_and_cache(self, datamodule: object) -> tuple[Tokenizer, Path]:
        # A DataModule of the user's own may have a `tokenizer`.
        if (tokenizer := self._tokenizer) is None:
            mixture = mixture_of(datamodule)
            tokenizer = (
                mixture.known_tokenizer if mixture else getattr(datamodule, "tokenizer", None)
            )
        if tokenizer is None:
            raise UserError(
                f"{type(self).__name__} found no tokenizer on the Trainer's DataModule. Give it "
                'one, as in tokenizer="openai-community/gpt2".'
            )
        cache = cache_root(self._cache_dir or getattr(datamodule, "cache_dir", None))
        return load_shared_tokenizer(tokenizer, cache), cache

    def _ready(self, trainer: Trainer, pl_module: LightningModule) -> Scorer:
        if self._scorer is not None:
            return self._scorer
        datamodule = getattr(trainer, "datamodule", None)
        reference: Reference | None = self._teacher
        if self._teacher:
            _refuse_shared_weights(self._teacher.network, pl_module)
        if self._start:
            self._start.settle(trainer, pl_module)
            reference = self._start if self._start.has_trained else None
        # One of our DataModules has checked its own tokenizer.
        is_checked = self._tokenizer is None and mixture_of(datamodule) is not None
        is_allowed = any(getattr(one, "allow_other_tokenizer", 0) for one in (self, datamodule))
        self._scorer = Scorer(
            pl_module,
            *self._tokenizer_and_cache(datamodule),
            seq_len=self._seq_len,
            logits_fn=self._logits_fn,
            reference=reference,
            allow_other_tokenizer=is_checked or is_allowed,
            trainer=trainer,
        )
        self._start_scoring(self._scorer, datamodule)
        return self._scorer

    def _run(self, trainer: Trainer, pl_module: LightningModule) -> dict[str, float]:
        scorer = self._ready(trainer, pl_module)
        with _averaged_weights(trainer, pl_module):
            return self._score(scorer, _dev_batches(trainer))

    def _log(self, pl_module: LightningModule, metrics: dict[str, float], **options: Any) -> None:
        shown = self._keys()
        for key, value in metrics.items():
            pl_module.log(key, value, prog_bar=shown.get(key, False), **options)

    def _of_this_step(self, trainer: Trainer, pl_module: LightningModule) -> dict[str, float]:
        if self._latest is None or self._latest[0] != trainer.global_step:
            self._latest = trainer.global_step, self._run(trainer, pl_module)
            # `log` would drop the values of a step that log_every_n_steps does not divide.
            for logger in trainer.loggers:
                logger.log_metrics(self._latest[1], step=max(trainer.global_step - 1, 0))
        return self._latest[1]

    def _scores_at(
        self, trainer: Trainer, pl_module: LightningModule, moment: Moment
    ) -> dict[str, float]:
        """Where `every_n_steps` sets the pace, none unless they are about to be read."""
        if not self._monitors:
            return self._run(trainer, pl_module)
        is_read = self._monitors.will_read(trainer, moment)
        return self._of_this_step(trainer, pl_module) if is_read else {}

    def _log_at_end(self, pl_module: LightningModule, metrics: dict[str, float]) -> None:
        options = {"logger": False} if self._monitors else {}
        # All ranks hold the same values. Lightning warns unless they are synced, and max is exact.
        self._log(pl_module, metrics, sync_dist=True, reduce_fx="max", **options)


def _refuse_shared_weights(teacher: Model, pl_module: LightningModule) -> None:
    trained = {id(weight) for weight in pl_module.parameters() if weight.requires_grad}
    if any(
        id(w) in trained for part in submodules(teacher) for w in part.parameters(recurse=False)
    ):
        raise UserError(
            "The reference shares weights with the model that is trained, so it would not stay "
            'frozen. Pass a copy, taken before any get_peft_model, or reference="start".'
        )


def _dev_batches(trainer: Trainer) -> int | None:
    return int(getattr(trainer, "fast_dev_run", 0)) or None


def _has_validation(trainer: Trainer) -> bool:
    is_empty = trainer.val_dataloaders is not None and not sum(trainer.num_val_batches)
    return trainer.enable_validation and not is_empty


class _Monitors:
    """A fit's callbacks that read any of `keys`. Lightning has no hook for when they will."""

    def __init__(self, trainer: Trainer, keys: Collection[str]) -> None:
        self._savers = [
            one
            for one in trainer.checkpoint_callbacks
            if isinstance(one, ModelCheckpoint)
            and (one.monitor in keys or any(f"{{{key}" in (one.filename or "") for key in keys))
        ]
        self._stoppers = [one for one in trainer.early_stopping_callbacks if one.monitor in keys]
        self._muted: list[EarlyStopping] = []
        if any(map(internals.saves_by_time, self._savers)):
            raise UserError(
                "A ModelCheckpoint that saves by train_time_interval would get the score of "
                "earlier weights. Give it every_n_train_steps instead, or have it monitor nothing."
            )

    def will_read(self, trainer: Trainer, moment: Moment) -> bool:
        if any(internals.will_save(one, trainer, moment) for one in self._savers):
            return True
        if moment == "batch" or not _has_validation(trainer):
            return False
        return any(
            internals.checks_at_epoch_end(one) == (moment == "epoch") for one in self._stoppers
        )

    def check_for_a_stop(self, trainer: Trainer) -> None:
        """With no validation to set the pace, patience counts the evaluations."""
        if not _has_validation(trainer):
            for one in self._stoppers:
                internals.check_for_a_stop(one, trainer)

    def mute_at_epoch_end(self, trainer: Trainer) -> None:
        """Or one evaluation would count twice, and an epoch with none would fail."""
        if not _has_validation(trainer):
            for one in self._stoppers:
                if internals.checks_at_epoch_end(one):
                    internals.set_checks_at_epoch_end(one, False)
                    self._muted.append(one)

    def release(self) -> None:
        while self._muted:
            internals.set_checks_at_epoch_end(self._muted.pop(), True)


def _averagers(trainer: Trainer) -> list[WeightAveraging]:
    return [one for one in getattr(trainer, "callbacks", ()) if isinstance(one, WeightAveraging)]


@contextmanager
def _averaged_weights(trainer: Trainer, module: LightningModule) -> Iterator[None]:
    """Between training steps, swap `WeightAveraging`'s weights in, as validation does itself."""
    with ExitStack() as stack:
        for one in _averagers(trainer) if trainer.training else ():
            # It may come later among the callbacks, and it takes in each step only once.
            WeightAveraging.on_train_batch_end(one, trainer, module, None, None, 0)
            WeightAveraging.on_validation_epoch_start(one, trainer, module)
            stack.callback(WeightAveraging.on_validation_epoch_end, one, trainer, module)
        yield


def _average_the_epoch(trainer: Trainer, module: LightningModule) -> bool:
    """Likewise bring forward an update that is due as an epoch ends, and say if there is one."""
    due = [one for one in _averagers(trainer) if one.should_update(epoch_idx=trainer.current_epoch)]
    for one in due:
        WeightAveraging.on_train_epoch_end(one, trainer, module)
    return bool(due)
