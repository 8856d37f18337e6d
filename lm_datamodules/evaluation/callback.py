"""Perplexity during a Trainer's run."""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, cast

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor

from ..cache import cache_root
from ..errors import UserError, check_flags, whole_number
from ..lightning_internals import call_in_strategy, patient_barrier
from ..loading.mixture import mixture_of
from ..model.causal_lm import CausalLM
from ..model.models import LogitsFn, Model, evaluating, submodules
from ..tokenization import Tokenizer, TokenizerLike
from ..tokens import load_shared_tokenizer
from .averaging import average_the_epoch, averaged_weights
from .c4 import has_c4
from .evaluation import Evaluation, Scoring
from .monitors import Moment, Monitors, has_validation
from .overlap import warn_of_overlap
from .provenance import Provenance, device_name, name_of, precision_of
from .reference import frozen, visiting
from .result import PerplexityResults
from .scorer import LogitsOf, Share, compared_losses, model_logits, model_losses
from .slices import DEFAULT_SLICES, SliceLike
from .starting_weights import StartingWeights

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


class PerplexityCallback(Callback):
    """Logs `perplexity/<slice>`, which `ModelCheckpoint` and `EarlyStopping` can monitor.

    It runs after each validation and test, or at the end of each epoch if there is no validation.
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
        reference: A frozen model to compare with, its Hub name or folder, or "start" for the
            weights that training started from. This logs `<prefix>/<slice>/kl` and the like. It
            is never in the optimizer or a checkpoint. `logits_fn` is used only for "start".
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
        self._every_n_steps = (
            None if every_n_steps is None else whole_number("every_n_steps", every_n_steps)
        )
        if not isinstance(prefix, str) or not prefix:
            raise UserError(f'prefix={prefix!r} is not valid. Pass a name such as "perplexity".')
        self._prefix = prefix
        self._tokenizer = tokenizer
        self._logits_fn = logits_fn
        self._cache_dir = cache_dir
        if not (reference is None or isinstance(reference, str | Path) or callable(reference)):
            raise UserError(
                f'reference={reference!r} is not valid. Pass a model, its name, or "start".'
            )
        self._start = StartingWeights() if reference == "start" else None
        self._teacher = None if self._start else reference
        if self._teacher is None and (reference_tokenizer, reference_device) != (None, None):
            raise UserError(
                "reference_tokenizer and reference_device are for a second model. Pass one as "
                "reference=, or leave them out."
            )
        self._reference_tokenizer = reference_tokenizer
        self._reference_device = torch.device(reference_device) if reference_device else None
        self.check_overlap = check_overlap
        self.allow_other_tokenizer = allow_other_tokenizer
        check_flags(self, "check_overlap", "allow_other_tokenizer")
        self._scoring: Scoring | None = None
        self._step_before_batch = 0
        # Only in a fit that goes by `every_n_steps`.
        self._monitors: Monitors | None = None
        self._latest: tuple[int, dict[str, float]] | None = None
        # Of the validation or test that is under way.
        self._pending: dict[str, float] | None = None
        self.results = PerplexityResults()

    @property
    def _keys(self) -> dict[str, str]:
        return {text.name: f"{self._prefix}/{text.name}" for text in self._evaluation.slices}

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Download and tokenize the slices, once on each node."""
        self._scoring = self._monitors = self._latest = None
        if stage == "predict":
            return
        datamodule = getattr(trainer, "datamodule", None)
        self._choose_slices(datamodule)
        self._refuse_shared_keys(trainer)
        if self._start:
            self._start.before_loading(pl_module)
        # As with prepare_data, the other ranks wait with no timeout.
        with patient_barrier():
            if trainer.local_rank == 0:
                self._prepare(datamodule)
            if self.check_overlap and trainer.is_global_zero:
                self._warn_of_overlap(datamodule)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Free the windows."""
        if self._monitors:
            self._monitors.release()
        self._scoring = self._monitors = None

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
        model_losses(pl_module, self._logits_fn)
        if self._every_n_steps is not None:
            fields = ("", *(f"/{field}" for field in _COMPARED))
            keys = {key + field for key in self._keys.values() for field in fields}
            self._monitors = Monitors(trainer, keys)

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
        if average_the_epoch(trainer, pl_module):
            self._latest = None
        if self._monitors:
            self._monitors.mute_at_epoch_end(trainer)
        if self._monitors or not has_validation(trainer):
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

    def _choose_slices(self, datamodule: object) -> None:
        self._evaluation = self._asked.held_out_from_c4() if has_c4(datamodule) else self._asked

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
        self._choose_slices(datamodule)
        self._evaluation.prepare(*self._tokenizer_and_cache(datamodule), datamodule)

    def _warn_of_overlap(self, datamodule: object) -> None:
        asked = self._evaluation
        warn_of_overlap(
            datamodule,
            asked.slices,
            *self._tokenizer_and_cache(datamodule),
            seq_len=asked.seq_len,
            max_windows=asked.max_windows,
        )

    def _loaded_teacher(self) -> Model | None:
        if isinstance(self._teacher, str | Path):
            # Loading may draw random numbers, which training would then miss.
            with torch.random.fork_rng([]), torch.inference_mode(False):
                self._teacher = CausalLM(self._teacher)
        return self._teacher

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
            tokenizer, cache = self._tokenizer_and_cache(datamodule)
            teacher, stated = self._loaded_teacher(), self._reference_tokenizer
            if teacher is not None:
                _refuse_shared_weights(teacher, pl_module)
                model_logits(teacher, None)
            if self._start:
                self._start.settle(trainer, pl_module)
            own = None if stated is None else load_shared_tokenizer(stated, cache)
            # One of our DataModules has checked its own tokenizer.
            is_checked = self._tokenizer is None and mixture_of(datamodule) is not None
            is_allowed = any(getattr(one, "allow_other_tokenizer", 0) for one in (self, datamodule))
            self._scoring = self._evaluation.scoring(
                pl_module, tokenizer, cache, datamodule, teacher, own, is_checked or is_allowed
            )
        return self._scoring

    def _run(self, trainer: Trainer, pl_module: LightningModule) -> dict[str, float]:
        device, scoring = trainer.strategy.root_device, self._ready(trainer, pl_module)
        teacher, losses_of = self._loaded_teacher(), model_losses(pl_module, self._logits_fn)

        def losses(inputs: Tensor, targets: Tensor) -> Tensor:
            with trainer.precision_plugin.forward_context():
                return call_in_strategy(trainer, losses_of, inputs, targets)

        with trainer.precision_plugin.forward_context():
            precision = precision_of(pl_module, device)
        has_start = self._start is not None and self._start.has_trained
        name = "start" if has_start else None if teacher is None else name_of(teacher)
        with (
            evaluating(pl_module, device),
            averaged_weights(trainer, pl_module),
            ExitStack() as stack,
        ):
            if reference_of := self._reference_logits(pl_module, device, stack):
                losses_of = compared_losses(model_logits(pl_module, self._logits_fn), reference_of)
            self.results = scoring.run(
                losses,
                device,
                _share(trainer),
                Provenance(name_of(pl_module), name, precision, device_name(device)),
                max_batches=_dev_batches(trainer),
                show_progress=trainer.is_global_zero and trainer.progress_bar_callback is not None,
            )
        metrics = {self._keys[name]: result.perplexity for name, result in self.results.items()}
        return metrics | {
            f"{self._keys[name]}/{field}": value
            for name, result in self.results.items()
            for field in _COMPARED
            if (value := getattr(result, field)) is not None
        }

    def _reference_logits(
        self, pl_module: LightningModule, device: torch.device, stack: ExitStack
    ) -> LogitsOf | None:
        if self._start and self._start.has_trained:
            return self._start.logits(pl_module, self._logits_fn)
        if (teacher := self._loaded_teacher()) is None:
            return None
        stack.enter_context(visiting(teacher, self._reference_device or device))
        logits_of = stack.enter_context(frozen(teacher, None, device))
        # A teacher keeps its own precision, whatever the Trainer's.
        return cast(LogitsOf, torch.autocast(device.type, enabled=False)(logits_of))

    def _log(self, pl_module: LightningModule, metrics: dict[str, float], **options: Any) -> None:
        for key, value in metrics.items():
            pl_module.log(key, value, prog_bar=key in self._keys.values(), **options)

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
