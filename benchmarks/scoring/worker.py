"""One contender on one model, in a fresh process."""

import json
import re
import sys
from pathlib import Path
from time import perf_counter, process_time

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from .comparisons import COMPARISONS
from .contenders import CONTENDERS, Scorer

# Fused attention is two matrix products with a softmax between them, which cannot be timed apart.
_PRODUCTS = re.compile(r"aten::(\w*mm|_scaled_dot_product\w*)")


def _megabytes(field: str) -> float:
    kibibytes = re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())
    return int(kibibytes[0]) * 1024 / 1e6


def _share_of_products(mean_loss: Scorer, rows: torch.Tensor) -> float:
    with torch.profiler.profile() as profile:
        start = perf_counter()
        mean_loss(rows)
        seconds = perf_counter() - start
    products = [event for event in profile.key_averages() if _PRODUCTS.fullmatch(event.key)]
    return 100 * sum(event.self_cpu_time_total for event in products) / 1e6 / seconds


def _measure(contender: str, name: str, rows_path: str) -> dict[str, float]:
    rows = torch.from_numpy(np.load(rows_path))
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    mean_loss = (CONTENDERS | COMPARISONS)[contender](model, AutoTokenizer.from_pretrained(name))
    # A short window maps the weights and starts the threads.
    mean_loss(rows[:1, :16])
    Path("/proc/self/clear_refs").write_text("5")  # The peak starts again from here.
    before, start, cpu_start = _megabytes("VmRSS"), perf_counter(), process_time()
    loss = mean_loss(rows)
    speed, cpu = rows.numel() / (perf_counter() - start), process_time() - cpu_start
    peak = _megabytes("VmHWM")
    figures = {"loss": loss, "speed": speed, "cpu": cpu, "peak": peak, "added": peak - before}
    return figures | {"products": _share_of_products(mean_loss, rows)}


if __name__ == "__main__":
    *job, answer = sys.argv[1:]
    Path(answer).write_text(json.dumps(_measure(*job)))
