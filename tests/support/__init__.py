"""Helpers that several test files share."""

import hashlib
import json
import random

import numpy as np
import torch
from lightning import Trainer


def digest(ids):
    return hashlib.sha256(np.asarray(ids).astype("<i8").tobytes()).hexdigest()[:16]


def quiet_trainer(**options):
    defaults = {
        "accelerator": "cpu",
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "num_sanity_val_steps": 0,
    }
    return Trainer(**defaults | options)


def sentences(count, seed=0):
    """Made-up sentences, all different."""
    rng = random.Random(seed)
    words = ["the", "a", "quick", "slow", "café", "fox", "dog", "runs", "sleeps", "over", "under"]
    return [f"{' '.join(rng.choices(words, k=rng.randint(2, 12)))} {n}." for n in range(count)]


def write_jsonl(path, texts):
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path


def stream_of(data, split="train"):
    """Every token of a split. `data` must pack rows in "hf" format with `keep_tail=True`."""
    data.setup()
    rows = list(getattr(data, f"{split}_dataset"))
    return torch.cat([row["input_ids"][row["attention_mask"] == 1] for row in rows]).tolist()
