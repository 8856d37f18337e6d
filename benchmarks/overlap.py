"""The speed and memory of `data.overlap`, on Zipf-distributed ids with planted passages.

Name a tokenizer, such as openai-community/gpt2, to match by letters and not by ids.
"""

import sys
import tempfile
import time
import tracemalloc
from pathlib import Path

import numpy as np

from lm_datamodules import TokenFilesDM

SHARD, SOUGHT, VOCABULARY = 25_000_000, 300_000, 50_000


def main(tokenizer: str | None = None) -> None:
    rng = np.random.default_rng(0)

    def ids(count: int) -> np.ndarray:
        return (VOCABULARY ** rng.random(count, np.float32)).astype(np.uint16)

    with tempfile.TemporaryDirectory() as name:
        folder, sought = Path(name), ids(SOUGHT)
        np.save(folder / "val.npy", sought)
        paths = [folder / f"train{number}.npy" for number in range(4)]
        for number, path in enumerate(paths):
            tokens = ids(SHARD)
            tokens[1000:1200] = sought[number * 1000 :][:200]
            np.save(path, tokens)
        for shards in (1, 4):
            data = TokenFilesDM(
                paths[:shards], tokenizer, val_path=folder / "val.npy", cache_dir=folder / "c"
            )
            data.setup("fit")
            tracemalloc.start()
            data.overlap("val")
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
            start = time.process_time()
            result = data.overlap("val")["val"]
            rate = shards * SHARD / (time.process_time() - start)
            print(
                f"{shards * SHARD:,} tokens: {rate / 1e6:.0f} million a CPU second, "
                f"{peak / 1e6:.0f} MB allocated at most, {result.matched} tokens matched"
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
