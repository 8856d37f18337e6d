"""datatrove's MinHash stages with its defaults, for `benchmarks.deduplicate`.

The last stage, which writes the kept text anew, is left out: its list of drops is read.
"""

import json
import sys
import time
from pathlib import Path

import numpy as np
from datatrove.pipeline.dedup import MinhashDedupBuckets, MinhashDedupCluster, MinhashDedupSignature
from datatrove.pipeline.dedup.minhash import MinhashConfig
from datatrove.pipeline.readers import JsonlReader


def main(folder: Path) -> None:
    config = MinhashConfig()
    signed, paired, removed = (str(folder / name) for name in ("signed", "paired", "removed"))
    sign = MinhashDedupSignature(signed, config)
    # Neither reading the text nor loading the word tokenizer is timed.
    documents = list(JsonlReader(str(folder / "text")).run())
    sign.get_shingles(documents[0].text)
    times = [time.process_time()]
    sign.run(documents)
    times.append(time.process_time())
    for rank in range(config.num_buckets):
        MinhashDedupBuckets(signed, paired, config=config).run(None, rank, config.num_buckets)
    times.append(time.process_time())
    MinhashDedupCluster(paired, removed, config).run()
    times.append(time.process_time())
    seconds = dict(zip(("signatures", "buckets", "clusters"), np.diff(times).tolist(), strict=True))
    dropped = np.fromfile(Path(removed, "000000.remove"), "<u4").tolist()
    (folder / "result.json").write_text(json.dumps({"seconds": seconds, "dropped": dropped}))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
