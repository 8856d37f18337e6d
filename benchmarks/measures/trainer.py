"""The percentage of a real Trainer's steps that goes to fetching batches."""

from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.profilers import SimpleProfiler
from torch import nn

from ..job import Job, Outcome

_STEPS = 40
_WIDTH = 32
_CLASSES = 256


class _Bigram(LightningModule):
    """So small that a CPU's step is as short as a GPU's. A real model would hide any wait."""

    def __init__(self, vocab_size: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Embedding(vocab_size, _WIDTH), nn.Linear(_WIDTH, _CLASSES))

    def training_step(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        logits = self.layers(batch["input_ids"][:, :-1]).flatten(0, 1)
        return nn.functional.cross_entropy(logits, batch["labels"][:, 1:].flatten() % _CLASSES)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters())


def run(contender: Any, job: Job, tokenizer: Any) -> Outcome:
    """By Lightning's own profiler, over every step, the first included."""
    profiler = SimpleProfiler()
    Trainer(
        accelerator="cpu",
        max_steps=_STEPS,
        profiler=profiler,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    ).fit(_Bigram(len(tokenizer)), datamodule=contender.datamodule(job, tokenizer))
    durations = dict(profiler.recorded_durations)
    waiting = sum(durations["[_TrainingEpochLoop].train_dataloader_next"])
    total = waiting + sum(durations["run_training_batch"])
    return Outcome(100 * waiting / total, note=f"steps of {1000 * total / _STEPS:.0f} ms")
