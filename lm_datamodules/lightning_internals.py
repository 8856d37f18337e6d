"""Every use of Lightning's private names. A new version of Lightning can break only this file."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from lightning import Callback, LightningModule, Trainer
from lightning.fabric.utilities.distributed import _InfiniteBarrier
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.strategies import FSDPStrategy, ModelParallelStrategy
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

T = TypeVar("T")
C = TypeVar("C", bound=Callback)

_last_barrier: list[Any] = []
_COUNTERS = ("ready", "started", "processed", "completed")
_VALIDATION = "epoch_loop.val_loop.batch_progress"
_WARNINGS_WITH_NO_REMEDY = (
    # A batch is read faster than a worker could send it.
    "The '.*' does not have many workers",
    # The way to say that there is no validation split.
    "Total length of `list` across ranks is zero",
    # Lightning's own call into torch, for every loader.
    r"`isinstance\(treespec, LeafSpec\)` is deprecated",
)


def add_callback(trainer: Any, kind: type[C]) -> C:
    """The Trainer's callback of this kind. A new one goes ahead of the user's."""
    if (found := next((one for one in trainer.callbacks if isinstance(one, kind)), None)) is None:
        trainer.callbacks.insert(0, found := kind())
    return found


def patient_barrier() -> Any:
    """A context that ends when all ranks have left it, however long that takes. It has a group."""
    # Kept, since torch 2.6 can deadlock when a gloo group is freed right after its last use.
    _last_barrier[:] = [_InfiniteBarrier()]
    return _last_barrier[0]


def trainer_of(module: LightningModule) -> Trainer | None:
    return module._trainer


def checkpoint_being_loaded(trainer: Trainer | None) -> dict[str, Any] | None:
    return (trainer._checkpoint_connector._loaded_checkpoint or None) if trainer else None


def on_checkpoint_chosen(trainer: Trainer, tell: Callable[[Any], None]) -> None:
    """Have `tell` called once with this run's checkpoint path, or None, before `prepare_data`."""
    connector = trainer._checkpoint_connector
    vars(connector)["_select_ckpt_path"] = partial(_select_and_tell, connector, tell)


def _select_and_tell(connector: Any, tell: Callable[[Any], None], *args: Any, **kwargs: Any) -> Any:
    del connector._select_ckpt_path
    tell(path := connector._select_ckpt_path(*args, **kwargs))
    return path


def loader_states(checkpoint: dict[str, Any]) -> list[Any]:
    fit_loop = checkpoint.get("loops", {}).get("fit_loop", {})
    return list(fit_loop.get("state_dict", {}).get("combined_loader", ()))


def forget_loaders(trainer: Trainer) -> None:
    trainer.fit_loop._combined_loader = trainer.fit_loop.epoch_loop.val_loop._combined_loader = None


def wraps_weights(trainer: Trainer) -> bool:
    """DDP's weights are whole, and a pass through it would shift when buffers are synced."""
    wrapper = trainer.strategy.model
    is_bare = wrapper is None or wrapper is trainer.lightning_module
    return not (is_bare or isinstance(wrapper, DistributedDataParallel))


def shards_weights(trainer: Trainer) -> bool:
    """Whether a forward pass on one rank waits for the others."""
    is_sharded = isinstance(trainer.strategy, FSDPStrategy | ModelParallelStrategy)
    return is_sharded or bool(getattr(trainer.strategy, "zero_stage_3", False))


def call_in_strategy(trainer: Trainer, function: Callable[..., T], *tensors: Tensor) -> T:
    """Call `function` inside the wrapper that gathers sharded weights, if there is one."""
    if not wraps_weights(trainer):
        return function(*tensors)
    strategy: Any = trainer.strategy
    module = trainer.lightning_module
    # Lightning can redirect the wrapper's forward only to an attribute of the module.
    vars(module)["_redirected"] = function
    try:
        result: T = strategy._forward_redirection(strategy.model, module, "_redirected", *tensors)
        return result
    finally:
        del vars(module)["_redirected"]


def hide_warnings_with_no_remedy() -> None:
    for message in _WARNINGS_WITH_NO_REMEDY:
        warnings.filterwarnings("ignore", message)


def steps_taken(trainer: Trainer) -> int:
    # With manual optimization, `global_step` counts each optimizer's steps.
    if trainer.lightning_module.automatic_optimization:
        return trainer.global_step
    batches: Any = trainer.fit_loop.epoch_loop.batch_progress.total
    # A batch that `on_train_batch_start` turns down counts as processed, but not as started.
    return int(min(batches.started, batches.processed))


def ends_step(trainer: Trainer) -> bool:
    """Whether the optimizer steps after the batch that is being trained on."""
    return not trainer.fit_loop._should_accumulate()


def validation_interval(trainer: Trainer) -> int | float | None:
    """In batches, or as a share of an epoch. None if it is a time."""
    is_timed = getattr(trainer, "_val_check_time_interval", None) is not None
    return None if is_timed else trainer.val_check_interval


def fetches_for_itself(trainer: Trainer) -> bool:
    step = trainer.lightning_module.training_step
    return is_param_in_hook_signature(step, "dataloader_iter", explicit=True)


def zero_gradients_by_call(trainer: Trainer) -> None:
    """With `dataloader_iter`, Lightning steps by the count of calls but zeroes by the last batch.

    A step then loses the gradients of its first batches, or keeps those of earlier steps.
    """
    loop = trainer.fit_loop.epoch_loop
    vars(loop.automatic_optimization)["_make_zero_grad_fn"] = partial(_zero_grad_fn, loop)


def _zero_grad_fn(loop: Any, last_fetched: int, optimizer: Any) -> Any:
    optimization = loop.automatic_optimization
    return type(optimization)._make_zero_grad_fn(optimization, loop.batch_idx, optimizer)


def has_fetched_one_batch_a_call(trainer: Trainer) -> bool:
    loop: Any = trainer.fit_loop
    return bool(loop._data_fetcher.fetched == loop.epoch_loop.batch_progress.current.ready)


def calls_made(checkpoint: dict[str, Any]) -> tuple[int, int]:
    """The calls of `training_step` that have returned: in all, and in the checkpoint's epoch."""
    batches = checkpoint["loops"]["fit_loop"]["epoch_loop.batch_progress"]
    return batches["total"]["processed"], batches["current"]["processed"]


def cap_batch_size_search(trainer: Trainer, largest: int) -> None:
    """The search doubles any size below the dataset's length, though the double may not fit."""
    loop: Any = trainer.fit_loop
    loader, progress = loop._combined_loader, loop.epoch_loop.batch_progress

    def length() -> int:
        # After a trial that ran out of memory, it must go on to a smaller size.
        has_failed = progress.current.ready > progress.current.completed
        return largest + 1 if has_failed else largest // 2 + 1

    # A trial runs with no callbacks, while a fit always has ours.
    if not trainer.callbacks:  # type: ignore[attr-defined]
        loader._dataset_length = length


def epoch_has_ended(checkpoint: dict[str, Any]) -> bool:
    if "loops" not in checkpoint:
        return False
    batches = checkpoint["loops"]["fit_loop"]["epoch_loop.batch_progress"]
    is_done = batches["current"]["processed"] == batches["current"]["ready"]
    return bool(batches["is_last_batch"] and is_done)


def restart_validation(checkpoint: dict[str, Any]) -> None:
    """Make a resumed validation whole: Lightning would skip the batches that it had counted."""
    if progress := checkpoint.get("loops", {}).get("fit_loop", {}).get(_VALIDATION):
        progress["current"] = dict.fromkeys(progress["current"], 0)


def rewrite_counters(
    trainer: Trainer, checkpoint: dict[str, Any], step: int, epoch: int, index: int, was_by: int
) -> None:
    """Have the fit go on at batch `index` of `epoch`. `was_by` is the saved run's accumulation."""
    loop = checkpoint["loops"]["fit_loop"]
    batches = loop["epoch_loop.batch_progress"]
    total = batches["total"]["processed"]
    if not trainer.lightning_module.automatic_optimization:
        total = step
    elif not batches["is_last_batch"]:
        total -= batches["current"]["processed"] % was_by
    # Mid-epoch, the counters are those of a checkpoint saved in `on_train_batch_end`.
    is_open = int(index > 0)
    epochs = _counters(epoch, ready=is_open, started=is_open)
    loop["epoch_progress"] = {"total": epochs, "current": epochs}
    loop["epoch_loop.batch_progress"] = {
        "total": _counters(total, completed=-is_open),
        "current": _counters(index, completed=-is_open),
        "is_last_batch": False,
    }
    loop["epoch_loop.state_dict"]["_batches_that_stepped"] = step - is_open
    loop.pop(_VALIDATION, None)


def _counters(count: int, **offsets: int) -> dict[str, int]:
    return {name: count + offsets.get(name, 0) for name in _COUNTERS}


def start_epoch_afresh(trainer: Trainer) -> None:
    trainer.fit_loop.epoch_loop.restarting = False


def is_training_on(trainer: Trainer, sampler: object) -> bool:
    return any(one is sampler for one in _samplers(trainer.fit_loop))


def active_samplers(trainer: Trainer) -> list[Any]:
    return _samplers(trainer._active_loop)


def _samplers(loop: Any) -> list[Any]:
    loaders = [] if loop._combined_loader is None else loop._combined_loader.flattened
    return [getattr(loader, "sampler", None) for loader in loaders]


def resize_epoch(trainer: Trainer, length: int) -> None:
    loop: Any = trainer.fit_loop
    if length == loop.max_batches or len(loop._combined_loader.flattened) > 1:
        return
    loop.max_batches = length
    loop._combined_loader.limits = [length]
    if isinstance(interval := validation_interval(trainer), float):
        trainer.val_check_batch = max(1, int(length * interval))
    elif isinstance(interval, int) and trainer.check_val_every_n_epoch:
        trainer.val_check_batch = min(interval, length)
    iter(loop._data_fetcher)


def weigh_logged_values(trainer: Trainer, is_left_out: Callable[[], bool]) -> None:
    """Have `self.log` count rows in floats, and pass over the batches that are left out."""
    results: Any = trainer._results

    def update(key: str, value: Any, batch_size: int) -> None:
        metric = results[key]
        before = getattr(metric, "value", None)
        type(results).update_metrics(results, key, value, 0 if is_left_out() else batch_size)
        if metric.is_tensor and metric.meta.on_epoch:
            if is_left_out():
                metric.value = before
            if metric.meta.is_mean_reduction:
                metric.cumulated_batch_size = metric.cumulated_batch_size.to(metric.value.dtype)

    results.update_metrics = update


def stop_weighing(trainer: Trainer) -> list[Any]:
    """Undo `weigh_logged_values`, and return the logged values that it did not reach."""
    results: Any = trainer._results
    del results.update_metrics
    return [one.value for one in results.values() if not one.is_tensor or one.meta.on_step]


def set_limits(trainer: Trainer, max_steps: int, max_epochs: int) -> None:
    trainer.fit_loop.epoch_loop.max_steps, trainer.fit_loop.max_epochs = max_steps, max_epochs


def is_about_to_log(trainer: Trainer) -> bool:
    """Whether the loggers get what is logged at the end of this training batch."""
    is_due = trainer._logger_connector.should_update_logs or getattr(trainer, "fast_dev_run", False)
    return bool(is_due) and ends_step(trainer)


def will_save(saver: ModelCheckpoint, trainer: Trainer, moment: str) -> bool:
    """Whether it is about to, at the end of this "batch", "validation" or "epoch"."""
    if saver._should_skip_saving_checkpoint(trainer):
        return False
    if moment == "batch":
        steps = saver._every_n_train_steps
        return steps > 0 and trainer.global_step % steps == 0
    if saver._should_save_on_train_epoch_end(trainer) != (moment == "epoch"):
        return False
    if moment == "validation" and saver._defer_save_until_validation:
        return True
    return bool(saver.every_n_epochs and (trainer.current_epoch + 1) % saver.every_n_epochs == 0)


def saves_by_time(saver: ModelCheckpoint) -> bool:
    return bool(saver._train_time_interval)


def checks_at_epoch_end(stopper: EarlyStopping) -> bool | None:
    return stopper._check_on_train_epoch_end


def set_checks_at_epoch_end(stopper: EarlyStopping, value: bool) -> None:
    stopper._check_on_train_epoch_end = value


def check_for_a_stop(stopper: EarlyStopping, trainer: Trainer) -> None:
    stopper._run_early_stopping_check(trainer)
