"""A training step's loss: its mean over all targets, its parts by source, and auxiliary losses."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from lightning import Callback, LightningModule, Trainer
from torch import Tensor, nn
from transformers.loss.loss_utils import ForCausalLMLoss

from ..errors import UserError
from ..lightning_internals import ends_step
from ..loading.batches import IGNORED
from ..loading.ranks import in_process_group
from .losses import in_float64
from .models import Logits, find_transformer

# Losses are divided by this, on every rank alike, until their step's count of targets is known.
_PROVISIONAL = 1024


class StepMean(Callback):
    """Sums a step's losses and targets, and exchanges them between the ranks once a step."""

    def __init__(self) -> None:
        self._forget()

    def _forget(self, *_: Any, **__: Any) -> None:
        # Of this rank's batches in the step: the loss, the targets, their squares, the batches.
        self._sums: Any = 0
        # What the gradients still have to be multiplied by.
        self._scale: Tensor | None = None

    on_train_start = on_train_epoch_start = _forget

    def add(
        self,
        trainer: Trainer,
        losses: Tensor,
        scored: Tensor,
        items: float | Tensor | None,
        auxiliary: Tensor | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        """The loss to go backward from and, at a step's last batch, its mean over all ranks.

        `items` is the mean number of targets in the step's batches, if that is known.
        """
        entropy, count, mean = losses.sum(), scored.sum(), None
        total = entropy if auxiliary is None else entropy + auxiliary * count
        mine = total.detach(), count, count.square(), torch.ones_like(count)
        self._sums = sums = self._sums + torch.stack([*map(in_float64, mine)])
        if is_last := ends_step(trainer):
            sums, self._sums = _over_ranks(trainer, sums), 0
            mean = (sums[0] / sums[1].clamp(min=1)).float()
        targets, accumulation = sums[1].clamp(min=1), trainer.accumulate_grad_batches
        if items is not None:
            # As the model would have it, but a padding batch adds nothing.
            return entropy / items + (0 if auxiliary is None else auxiliary * scored.any()), mean
        # Gradients are averaged over the ranks.
        if accumulation == 1:
            return total * (trainer.world_size / targets).to(total.dtype), mean
        if not trainer.strategy.handles_gradient_accumulation:
            self._scale = _PROVISIONAL * accumulation / targets if is_last else None
            return total * (trainer.world_size / _PROVISIONAL), mean
        if is_last and sums[2] * sums[3] != sums[1].square():
            raise UserError(
                f"{type(trainer.strategy).__name__} accumulates gradients itself, so batches "
                "with few targets would count too much. Give the batches num_items_in_batch, "
                'with batch_format="hf" and token_weighted=True, or do not accumulate.'
            )
        return total / count.clamp(min=1), mean

    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: torch.optim.Optimizer
    ) -> None:
        scale, self._scale = self._scale, None
        if scale is None:
            return
        for group in optimizer.param_groups:
            for gradient in (w.grad for w in group["params"] if w.grad is not None):
                # The part that this rank holds, if it is sharded.
                own = gradient.to_local() if hasattr(gradient, "to_local") else gradient
                own.detach().mul_(scale.to(own.device))


def _over_ranks(trainer: Trainer, sums: Tensor) -> Tensor:
    if not in_process_group() or trainer.world_size == 1:
        return torch.as_tensor(trainer.strategy.reduce(sums, reduce_op="sum"))
    dist.all_reduce(sums)  # The strategy's own `reduce` waits at a barrier first.
    return sums


class SourceLosses(Callback):
    """Logs each source's mean loss. All ranks keep a sum for every source, to reduce alike."""

    def __init__(self) -> None:
        self._names: Sequence[str] = ()
        self._sums: Tensor | None = None
        self._step = 0

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._sums = None

    def add(
        self, step: int, names: Sequence[str], sources: Tensor, losses: Tensor, scored: Tensor
    ) -> None:
        rows = torch.stack([in_float64(one.detach()).sum(1) for one in (losses, scored)], dim=1)
        if self._sums is None:
            self._sums = rows.new_zeros(len(names), 2)
        # A padding row has no targets, so it adds nothing wherever it goes.
        self._sums.index_add_(0, sources.clamp(min=0).to(rows.device), rows)
        self._names, self._step = names, step

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, *args: Any, **kwargs: Any
    ) -> None:
        if self._sums is None or trainer.global_step == self._step:
            return
        sums, self._sums = trainer.strategy.reduce(self._sums, reduce_op="sum").tolist(), None
        means = {
            f"train/{name}/loss": loss / targets
            for name, (loss, targets) in zip(self._names, sums, strict=True)
            if targets
        }
        # `log` would repeat a source's last value at the steps that have none of its rows.
        pl_module.log_dict(means, logger=False, on_step=True, on_epoch=False, batch_size=1)
        interval = getattr(trainer, "log_every_n_steps", 0)
        if interval and trainer.global_step % interval == 0:
            for logger in trainer.loggers:
                logger.log_metrics(means, step=trainer.global_step - 1)


def may_add_a_loss(network: nn.Module) -> bool:
    """Whether the model is to be given labels. With those, a fused loss may withhold the logits."""
    if (transformer := find_transformer(network)) is None:
        return False
    config = transformer.config.get_text_config()
    author = next(kind for kind in type(transformer).__mro__ if "forward" in vars(kind))
    is_custom = vars(transformer).get("_loss_function", ForCausalLMLoss) is not ForCausalLMLoss
    return (
        is_custom
        or not author.__module__.startswith("transformers.")
        or any(
            getattr(config, name, None) for name in ("output_router_logits", "z_loss_coefficient")
        )
    )


class AuxiliaryLoss:
    """What a Transformers model adds to the cross-entropy, such as its routers' loss."""

    def __init__(self, targets: Tensor) -> None:
        self._labels = nn.functional.pad(targets[:, :-1], (1, 0), value=IGNORED)
        self.value: Tensor | None = None

    def logits(
        self, network: nn.Module, ids: Tensor, mask: Tensor | None, positions: Tensor | None
    ) -> Tensor:
        transformer, is_replaced = find_transformer(network), False
        own = transformer.loss_function

        def without_entropy(*args: Any, **kwargs: Any) -> Any:
            nonlocal is_replaced
            if is_replaced:
                return own(*args, **kwargs)  # That of another head.
            is_replaced = True
            if own is ForCausalLMLoss or (self._labels == IGNORED).all():
                return torch.zeros((), device=self._labels.device)
            return own(*args, **kwargs) - ForCausalLMLoss(*args, **kwargs)

        call, transformer.loss_function = Logits(network), without_entropy
        try:
            output = call.output(ids, mask, positions, self._labels)
        finally:
            transformer.loss_function = own
        if is_replaced:
            self.value = getattr(output, "loss", None)
        if self.value is None and getattr(output, "aux_loss", None) is not None:
            raise UserError(
                f"CausalLM cannot tell how {type(transformer).__name__} weighs its aux_loss. "
                "Train it in a LightningModule of your own, on self.model(**batch).loss."
            )
        return call.logits_in(output, ids)
