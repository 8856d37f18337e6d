"""One contender on one model, in a fresh process."""

import json
import re
import sys
from pathlib import Path
from time import perf_counter

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from .contenders import CONTENDERS


def _megabytes(field: str) -> float:
    kibibytes = re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())
    return int(kibibytes[0]) * 1024 / 1e6


def _measure(contender: str, name: str, rows_path: str) -> dict[str, float]:
    rows = torch.from_numpy(np.load(rows_path))
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    mean_loss = CONTENDERS[contender](model, AutoTokenizer.from_pretrained(name))
    # A short window maps the weights and starts the threads.
    mean_loss(rows[:1, :16])
    Path("/proc/self/clear_refs").write_text("5")  # The peak starts again from here.
    before, start = _megabytes("VmRSS"), perf_counter()
    loss = mean_loss(rows)
    seconds, peak = perf_counter() - start, _megabytes("VmHWM")
    return {"loss": loss, "speed": rows.numel() / seconds, "peak": peak, "added": peak - before}


if __name__ == "__main__":
    *job, answer = sys.argv[1:]
    Path(answer).write_text(json.dumps(_measure(*job)))
