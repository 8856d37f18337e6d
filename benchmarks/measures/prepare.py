"""Seconds from files of text, with an empty cache, to rows that are ready to load."""

import hashlib
from time import perf_counter
from typing import Any

from ..contenders import Contender
from ..job import Job, Outcome


def run(contender: Contender, job: Job, tokenizer: Any) -> Outcome:
    """The tokens are read back for their digest after the clock stops."""
    given = contender.preload(job, tokenizer) if hasattr(contender, "preload") else tokenizer
    start = perf_counter()
    prepared = contender.prepare(job, given)
    seconds = perf_counter() - start
    if job.corpus.repeats_text:
        return Outcome(seconds)  # no peer prepares it, so there is nothing to compare with
    count, digest = 0, hashlib.sha256()
    for ids in contender.tokens(prepared):
        count += len(ids)
        digest.update(ids.astype("<u4").tobytes())
    return Outcome(seconds, f"{count:,} tokens, sha256 {digest.hexdigest()}")
