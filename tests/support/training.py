"""A tiny model that records the rows it is given, and a corpus whose rows name themselves."""

import torch
from lightning import LightningModule

from lm_datamodules import TextFilesDM

SEQ_LEN = 4


def write_numbered(path, rows, first=0):
    """Text whose row i, in bytes at SEQ_LEN, spells `first + i`."""
    path.write_text("".join(f"{first + row:04}" for row in range(rows)))
    return path


def numbered_data(path, **options):
    defaults = {"tokenizer": "byte", "seq_len": SEQ_LEN, "add_eos": False}
    if "val_path" not in options:
        defaults["split"] = (1, 0)
    return TextFilesDM(path, **defaults | options)


def inputs_of(batch):
    return batch["input_ids"] if isinstance(batch, dict) else batch[0]


def numbers_of(batch):
    return [int(bytes(row)) for row in inputs_of(batch).tolist()]


class Recorder(LightningModule):
    """`seen` holds (step, rows) for each training batch, and `evaluated` each other's rows."""

    def __init__(self, describe=numbers_of):
        super().__init__()
        generator = torch.Generator().manual_seed(0)
        self.table = torch.nn.Parameter(torch.randn(300, 2, generator=generator))
        self.describe = describe
        self.seen, self.evaluated = [], []

    def training_step(self, batch):
        self.seen.append((self.global_step, self.describe(batch)))
        return (self.table[inputs_of(batch)].sum(dim=1) - 1).square().mean()

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        labels = batch["labels"] if isinstance(batch, dict) else batch[1]
        self.evaluated.append(self.describe(batch) if (labels != -100).any() else [])

    test_step = validation_step

    def predict_step(self, batch):
        return self.describe(batch)

    def configure_optimizers(self):
        optimizer = torch.optim.Adam([self.table], lr=0.01)
        decay = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.98)
        return [optimizer], [{"scheduler": decay, "interval": "step"}]


def rows_by_step(seen_by_rank):
    """Each step's rows in the global order: batch by batch, and rank by rank within a batch."""
    steps = {}
    for batches in zip(*seen_by_rank, strict=True):
        for step, rows in batches:
            steps.setdefault(step, []).extend(rows)
    return steps
