"""Loading with `infill=` on one core: `python -m benchmarks.infill`.

The text is the standard library's Python source, and the tokenizer is given the markers.
"""

import argparse
import os
import sysconfig
import tempfile
import time
from itertools import islice
from pathlib import Path

from transformers import AutoTokenizer

from lm_datamodules import FillInMiddle, TextFilesDM

_BATCHES, _BATCH_SIZE, _SEQ_LEN = 200, 8, 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M")
    markers = ["<fim_prefix>", "<fim_middle>", "<fim_suffix>"]
    tokenizer = AutoTokenizer.from_pretrained(parser.parse_args().tokenizer)
    tokenizer.add_tokens(markers, special_tokens=True)
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    with tempfile.TemporaryDirectory() as cache:
        options = {"seq_len": _SEQ_LEN, "batch_size": _BATCH_SIZE, "split": (1, 0)}
        for infill in (None, FillInMiddle(0.5), FillInMiddle(1)):
            data = TextFilesDM(
                files, tokenizer=tokenizer, infill=infill, cache_dir=cache, **options
            )
            next(batches := data.iter_batches())
            start = time.process_time()
            tokens = sum(batch["input_ids"].numel() for batch in islice(batches, _BATCHES))
            rate = tokens / (time.process_time() - start) / 1e6
            print(f"rate={infill.rate if infill else 0}: {rate:.1f} M tokens/s")


if __name__ == "__main__":
    main()
