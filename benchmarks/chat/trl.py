"""TRL's `SFTTrainer` with `assistant_only_loss`, and a process for each core."""

import os
from pathlib import Path
from typing import Any

from datasets import load_dataset
from transformers import LlamaConfig, LlamaForCausalLM
from trl import SFTConfig, SFTTrainer

PACKAGES = ("trl", "datasets")


def prepare(path: str, tokenizer: Any, seq_len: int, output: Path) -> Any:
    """The trainer prepares as it is made. It needs a model, so it gets a tiny one."""
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), num_hidden_layers=1, **sizes))
    config = SFTConfig(
        str(output),
        assistant_only_loss=True,
        max_length=seq_len,
        dataset_num_proc=len(os.sched_getaffinity(0)),
        use_cpu=True,
        bf16=False,
        report_to=[],
    )
    rows = load_dataset("json", data_files=path, split="train", cache_dir=str(output))
    return SFTTrainer(model, config, train_dataset=rows, processing_class=tokenizer).train_dataset
