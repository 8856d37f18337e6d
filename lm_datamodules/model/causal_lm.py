"""A small LightningModule that trains a causal language model."""

import math
import os
from collections.abc import Mapping, Sequence
from itertools import takewhile
from pathlib import Path
from typing import Any, Literal

import torch
from lightning.fabric.utilities.data import AttributeDict
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor, nn
from transformers import PretrainedConfig

from ..errors import UserError, check_choice, first_line, whole_number
from ..lightning_internals import add_callback, restart_validation, trainer_of
from ..loading.batches import IGNORED
from ..loading.mixture import mixture_of
from ..loading.ranks import in_process_group
from ..storage import NOT_SAVED
from ..tokenization import Tokenizer
from .embeddings import grow_embedding, train_rows
from .isolation import supply_document_ends
from .isolation_guard import guard_isolation
from .losses import in_float64, next_tokens, precise_losses, token_losses
from .models import Logits, check_model, context_length, embedding_size, is_sharded
from .networks import build_network, plain_config
from .saving import CHECKPOINT_KEY, trained_with, write_folder
from .training_loss import AuxiliaryLoss, SourceLosses, StepMean, may_add_a_loss
from .vocabulary import check_added_tokens, check_embedding, check_rows_saved, note_tokenizer_source

Batch = Mapping[str, Any] | Sequence[Tensor]


class CausalLM(LightningModule):
    """Trains a causal language model with AdamW, on either batch format.

    It logs `train/loss`, `val/loss`, `val/perplexity`, `test/loss` and `test/perplexity`, each a
    mean over the tokens of all ranks. With several loaders it adds `val/<name>/loss` and so on.
    On a mixture that has `with_origin=True` it adds `train/<source>/loss`. A source of weight 0 is
    logged under its own name only. What a Transformers model adds to its loss, such as a router's,
    is trained on and is part of `train/loss`.

    A checkpoint holds the config of a Transformers model and of its PEFT adapters, so
    `load_from_checkpoint(path)` needs nothing else. For any other module, pass `model=` again.

    Args:
        model: A Hub name or a folder, for pretrained weights in fp32. A Transformers config, or a
            dict with its `model_type` and settings, to start from scratch. Or any module that
            maps token ids to logits.
        vocab_size: The tokenizer's size. It sets a config's vocabulary, and grows the embedding
            of a Transformers model that is too small.
        lr: The peak learning rate.
        weight_decay: Applies to all but biases and norms.
        betas: AdamW's betas.
        warmup_steps: Optimizer steps over which the rate rises to `lr`.
        schedule: After the warmup, stay at `lr`, or decay until the Trainer's last step.
        min_lr_ratio: Where the cosine ends, as a fraction of `lr`.
        max_new_tokens: The longest continuation that `predict` generates for a prompt.

    Attributes:
        model: The network.
    """

    _counts_only_targets = True

    def __init__(
        self,
        model: str | Path | dict[str, Any] | PretrainedConfig | nn.Module,
        *,
        vocab_size: int | None = None,
        lr: float = 1e-4,
        weight_decay: float = 0.01,
        betas: tuple[float, float] = (0.9, 0.95),
        warmup_steps: int = 0,
        schedule: Literal["constant", "cosine"] = "constant",
        min_lr_ratio: float = 0.1,
        max_new_tokens: int = 32,
    ) -> None:
        super().__init__()
        check_choice("schedule", schedule, ("constant", "cosine"))
        vocab_size = None if vocab_size is None else whole_number("vocab_size", vocab_size)
        self.lr = float(lr)
        self.weight_decay = float(weight_decay)
        self.betas = (float(betas[0]), float(betas[1]))
        self.warmup_steps = whole_number("warmup_steps", warmup_steps, minimum=0)
        self.schedule = schedule
        self.min_lr_ratio = float(min_lr_ratio)
        self.max_new_tokens = whole_number("max_new_tokens", max_new_tokens)
        self.model = build_network(model, vocab_size)
        check_model(self.model)
        supply_document_ends(self.model)
        self._trained_with: dict[str, Any] | None = None
        self._sums: dict[int, Tensor] = {}
        self._may_add_a_loss = may_add_a_loss(self.model)
        # Only while a training step calls `forward`.
        self._auxiliary: AuxiliaryLoss | None = None

        self.save_hyperparameters(ignore="model")
        # Plain values in place of the caller's, so that checkpoints load with weights_only=True.
        numbers = ("lr", "weight_decay", "warmup_steps", "min_lr_ratio", "max_new_tokens")
        self.hparams.update({name: getattr(self, name) for name in numbers})
        self.hparams.update(vocab_size=vocab_size, betas=list(self.betas))
        if (config := plain_config(self.model)) is not None:
            self.hparams["model"] = config

    @property
    def hparams_initial(self) -> AttributeDict:
        """What loggers record. The prefix keeps these from clashing with the DataModule's."""
        return AttributeDict({f"model/{k}": v for k, v in self.hparams.items() if k[0] != "_"})

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
    ) -> Tensor:
        """The logits, `[rows, positions, vocabulary]`."""
        if position_ids is not None and not torch.compiler.is_compiling():
            supply_document_ends(self.model)  # The attention may have been switched.
        if self._auxiliary is not None:
            return self._auxiliary.logits(self.model, input_ids, attention_mask, position_ids)
        return Logits(self.model)(input_ids, attention_mask, position_ids)

    def save_pretrained(self, folder: str | os.PathLike[str], *, merge: bool = False) -> None:
        """Write a Transformers folder, with the tokenizer and chat template as they were trained.

        Its generation config stops at the end of a turn. Of a Trainer's ranks, the first writes.

        Args:
            folder: A new or empty one.
            merge: For a PEFT model, write whole weights in place of the adapter.
        """
        if is_sharded(self.model):
            raise UserError("The weights are sharded. Run `lm-datamodules save` on a checkpoint.")
        if (trainer := trainer_of(self)) is None or trainer.is_global_zero:
            write_folder(self.model, self._trained_with, folder, merge)

    def setup(self, stage: str) -> None:
        """Refuse data that does not fit the model."""
        if (tokenizer := self._tokenizer()) is not None:
            check_embedding(self.model, tokenizer)
        self._check_added_tokens()
        check_model(self.model, None if stage == "predict" else self._from_datamodule("seq_len"))
        self._may_add_a_loss = may_add_a_loss(self.model)  # Its config may have been edited.
        if (trainer := trainer_of(self)) is not None:
            guard_isolation(trainer)

    def on_train_start(self) -> None:
        """A vocabulary that is swapped in on purpose is the model's own from here on."""
        data = getattr(self.trainer, "datamodule", None) or self.trainer.train_dataloader
        self._trained_with = trained_with(mixture_of(data))
        if self._from_datamodule("allow_other_tokenizer"):
            self._adopt_tokenizer(self._from_datamodule("tokenizer"))

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        """The loss, scaled so that every target of an optimizer step has the same weight."""
        auxiliary = AuxiliaryLoss(_unpacked(batch)[1]) if self._may_add_a_loss else None
        self._auxiliary = auxiliary
        try:
            losses, scored = self._losses(batch)
        finally:
            self._auxiliary = None
        items = batch.get("num_items_in_batch") if isinstance(batch, Mapping) else None
        is_planned = getattr(self._from_datamodule("_progress"), "fit", None)
        if not (is_planned or self.trainer.strategy.handles_gradient_accumulation):
            items = None  # A loader alone knows nothing of the Trainer's accumulation.
        added = None if auxiliary is None else auxiliary.value
        step_mean = add_callback(self.trainer, StepMean)
        loss, mean = step_mean.add(self.trainer, losses, scored, items, added)
        if mean is not None:
            self.log("train/loss", mean, prog_bar=True, batch_size=len(losses))
        sources = batch.get("source_index") if isinstance(batch, Mapping) else None
        if sources is not None and any(names := self._from_datamodule("source_names") or ()):
            by_source = add_callback(self.trainer, SourceLosses)
            by_source.add(self.global_step, names, sources, losses, scored)
        return loss

    def validation_step(self, batch: Batch, batch_idx: int, dataloader_idx: int = 0) -> None:
        """Add the batch to its loader's sums."""
        sums = torch.stack([in_float64(values).sum() for values in self._losses(batch)])
        self._sums[dataloader_idx] = self._sums.get(dataloader_idx, 0) + sums

    def test_step(self, batch: Batch, batch_idx: int, dataloader_idx: int = 0) -> None:
        """As in validation."""
        self.validation_step(batch, batch_idx, dataloader_idx)

    def on_validation_epoch_start(self) -> None:
        """Start the sums afresh."""
        self._sums = {}

    on_test_epoch_start = on_validation_epoch_start

    def on_validation_epoch_end(self) -> None:
        """Log the `val/` means."""
        self._log_means("val", self.trainer.val_dataloaders)

    def on_test_epoch_end(self) -> None:
        """Log the `test/` means."""
        self._log_means("test", self.trainer.test_dataloaders)

    def predict_step(self, batch: Batch, batch_idx: int, dataloader_idx: int = 0) -> dict[str, Any]:
        """Continue prompts greedily, or score rows of text.

        A batch of prompts gives `generated_ids` (a list for each), `generated` (their text, if the
        DataModule has a tokenizer) and `targets`. Any other gives each row's mean `loss`, and how
        many `tokens` were scored in it.
        """
        if not (isinstance(batch, Mapping) and "inputs" in batch):
            losses, scored = self._losses(batch)
            return {"loss": losses.sum(1) / scored.sum(1).clamp(min=1), "tokens": scored.sum(1)}
        tokenizer = self._tokenizer()
        eos_id = getattr(tokenizer, "eos_id", None)
        rows = continue_prompts(self.model, batch["inputs"], self.max_new_tokens, eos_id)
        texts = {} if tokenizer is None else {"generated": [tokenizer.decode(row) for row in rows]}
        return {"generated_ids": rows, **texts, "targets": batch.get("targets")}

    def configure_optimizers(self) -> OptimizerLRScheduler:
        """AdamW, with its schedule if there is one."""
        # By name, not by shape: FSDP flattens the weights.
        exempt = {
            weight
            for module in self.modules()
            for name, weight in module.named_parameters(recurse=False)
            if "bias" in name or "Norm" in type(module).__name__
        }
        trained = [weight for weight in self.parameters() if weight.requires_grad]
        groups: list[dict[str, Any]] = [
            {"params": [w for w in trained if w not in exempt], "weight_decay": self.weight_decay},
            {"params": [w for w in trained if w in exempt], "weight_decay": 0.0},
        ]
        groups = [group for group in groups if group["params"]]
        try:
            optimizer = torch.optim.AdamW(groups, lr=self.lr, betas=self.betas)
        except ValueError as error:
            raise UserError(f"{first_line(error)}. Check the model's lr and betas.") from error
        if self.schedule == "constant" and not self.warmup_steps:
            return optimizer
        last_step = self._last_step() if self.schedule == "cosine" else math.inf
        scheduler = torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda step: self._lr_factor(step, last_step)
        )
        return {
            "optimizer": optimizer,
            "lr_scheduler": {"scheduler": scheduler, "interval": "step"},
        }

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Keep the tokenizer and the chat template, for `save_pretrained`."""
        checkpoint[CHECKPOINT_KEY] = self._trained_with

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Make a resumed validation whole: Lightning would skip the batches it had counted."""
        restart_validation(checkpoint)
        self._trained_with = saved = checkpoint.get(CHECKPOINT_KEY)
        self._check_added_tokens()
        if saved:
            self._add_rows(saved["added_ids"])
        config = checkpoint.get("hyper_parameters", {}).get("model")
        if not isinstance(config, Mapping):
            return
        if (tokenizer := self._tokenizer()) is not None:
            check_rows_saved(tokenizer, config.get("vocab_size"))
        if "own_tokenizer" in config:
            self._adopt_tokenizer(config["own_tokenizer"])
        elif config.get("_name_or_path"):
            # An older checkpoint names it only among the DataModule's arguments.
            arguments = checkpoint.get("datamodule_hyper_parameters", {})
            self._adopt_tokenizer(arguments.get("tokenizer"))

    def _make_room_for(self, tokenizer: Tokenizer | None) -> None:
        """For what `special_tokens=` added. A tokenizer that is too large anyway is refused."""
        size = embedding_size(self.model) or 0
        if tokenizer is not None and tokenizer.vocab_size - len(tokenizer.added) <= size:
            self._add_rows(tokenizer.added_ids)

    def _check_added_tokens(self) -> None:
        saved, tokenizer = self._trained_with, self._tokenizer()
        if saved and tokenizer and not self._from_datamodule("allow_other_tokenizer"):
            check_added_tokens(
                tokenizer, dict(zip(saved["added"], saved["added_ids"], strict=True))
            )

    def _add_rows(self, ids: list[int]) -> None:
        if ids and not is_sharded(self.model):
            grow_embedding(self.model, max(ids) + 1)
            train_rows(self.model, ids)
            if (config := plain_config(self.model)) is not None:
                self.hparams["model"] = config

    def _adopt_tokenizer(self, spec: object) -> None:
        is_named = isinstance(spec, str | os.PathLike) and spec not in ("char", NOT_SAVED)
        name = os.path.expanduser(str(spec)) if is_named else ""
        note_tokenizer_source(self.model, name)
        if "model" in self.hparams:
            self.hparams["model"] = self.hparams["model"] | {"own_tokenizer": name}

    def _from_datamodule(self, name: str) -> Any:
        return getattr(getattr(trainer_of(self), "datamodule", None), name, None)

    def _tokenizer(self) -> Tokenizer | None:
        mixture = mixture_of(getattr(trainer_of(self), "datamodule", None))
        return mixture.known_tokenizer if mixture else None

    def _losses(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Each position's loss, and whether it is scored."""
        inputs, targets = _unpacked(batch)
        losses_of = token_losses if torch.is_grad_enabled() else precise_losses
        return losses_of(self(*inputs), targets), targets != IGNORED

    def _log_means(self, stage: str, loaders: Any) -> None:
        names: list[object] = []
        if isinstance(loaders, Mapping):
            names = list(loaders)
        elif isinstance(loaders, list | tuple) and len(loaders) > 1:
            names = list(range(len(loaders)))
        sums = in_float64(torch.zeros(len(names) or 1, 2, device=self.device))
        for index, loader_sums in self._sums.items():
            sums[index] = loader_sums
        sums = self.trainer.strategy.reduce(sums, reduce_op="sum")
        mixture = mixture_of(getattr(self.trainer, "datamodule", None))
        watched = mixture.evaluated_only if mixture else ()
        weighted = [index for index, name in enumerate(names or [None]) if name not in watched]
        parts = {stage: sums[weighted].sum(0)} if weighted else {}
        parts |= {f"{stage}/{name}": sums[index] for index, name in enumerate(names)}
        for prefix, (loss_sum, tokens) in parts.items():
            loss = loss_sum / tokens
            means = {f"{prefix}/loss": loss.item(), f"{prefix}/perplexity": loss.exp().item()}
            # All ranks hold the same values. Lightning warns unless they are synced; max is exact.
            self.log_dict(means, prog_bar=prefix == stage, sync_dist=True, reduce_fx="max")

    def _last_step(self) -> float:
        steps = self.trainer.estimated_stepping_batches
        if not 0 <= steps < math.inf:
            raise UserError(
                'schedule="cosine" needs to know when training ends. Pass max_steps or max_epochs '
                "to the Trainer."
            )
        return steps

    def _lr_factor(self, step: int, last_step: float) -> float:
        if step < self.warmup_steps:
            return (step + 1) / self.warmup_steps
        progress = min((step - self.warmup_steps) / max(last_step - self.warmup_steps, 1), 1)
        return 1 - (1 - self.min_lr_ratio) * (1 - math.cos(math.pi * progress)) / 2


def _unpacked(batch: Batch) -> tuple[tuple[Any, ...], Tensor]:
    """The arguments of `forward`, and each position's target."""
    if not isinstance(batch, Mapping):
        ids, targets, *position_ids = batch
        return (ids, None, *position_ids), targets
    ids, mask, labels = batch["input_ids"], batch.get("attention_mask"), batch.get("labels")
    if labels is None:
        labels = ids if mask is None else ids.masked_fill(mask == 0, IGNORED)
    return (ids, mask, batch.get("position_ids")), next_tokens(labels)


def continue_prompts(
    network: Any, inputs: Mapping[str, Tensor], max_new_tokens: int, eos_id: int | None
) -> list[list[int]]:
    """The new ids of each prompt, up to EOS and without it."""
    ids = inputs["input_ids"]
    mask = inputs.get("attention_mask", torch.ones_like(ids))
    # A pass through sharded weights waits for all ranks, so none may stop before the others.
    in_step = is_sharded(network) and in_process_group()
    if not hasattr(network, "generation_config"):
        prompts = [row[kept.bool()] for row, kept in zip(ids, mask, strict=True)]
        most = torch.tensor(len(prompts), device=ids.device)
        if in_step:
            torch.distributed.all_reduce(most, torch.distributed.ReduceOp.MAX)
        prompts += prompts[:1] * (int(most) - len(prompts))
        stop_id, logits = None if in_step else eos_id, Logits(network)
        rows = [_continue_one(logits, row, max_new_tokens, stop_id) for row in prompts]
        return [list(takewhile(lambda i: i != eos_id, row)) for row in rows[: len(ids)]]

    width = ids.shape[1]
    if (context := context_length(network)) and width + max_new_tokens > context:
        raise UserError(
            f"A prompt of {width} tokens and max_new_tokens={max_new_tokens} do not fit the "
            f"model's context of {context}. Lower max_new_tokens, or the DataModule's seq_len."
        )
    own = network.generation_config.eos_token_id
    ends = [end for end in (eos_id, *(own if isinstance(own, list) else [own])) if end is not None]
    generated = network.generate(
        input_ids=ids,
        attention_mask=mask,
        max_new_tokens=max_new_tokens,
        do_sample=False,
        synced_gpus=in_step or None,
        eos_token_id=ends or None,
        pad_token_id=ends[0] if ends else None,
    )
    return [list(takewhile(lambda i: i not in ends, row)) for row in generated[:, width:].tolist()]


def _continue_one(logits: Logits, prompt: Tensor, count: int, eos_id: int | None) -> list[int]:
    """One prompt at a time, since a plain module may not know how to skip left padding."""
    ids = prompt
    for _ in range(count):
        best = logits(ids[None])[0, -1].argmax(dim=-1, keepdim=True)
        if best.item() == eos_id:
            break
        ids = torch.cat([ids, best])
    return ids[len(prompt) :].tolist()
