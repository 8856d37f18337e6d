"""Asking the Hub sparingly: once for all the ranks of a job, and again after a rate limit."""

import json
import os
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, TypeVar

from ..cache import digest_of, lock_for, make_cache_folder, read_json, write_json
from ..errors import UserError, first_line
from ..reporting import log

T = TypeVar("T")

# In seconds. The Hub counts requests in windows of five minutes, so this outlasts two.
PATIENCE = 660.0
# The ranks of a job start within about a minute of each other.
_JOB_START = time.time() - 60
# A process group's store refuses a value of over 8 MiB.
_VALUE_BYTES = 2**22


def patiently(ask: Callable[[], T], patience: float = PATIENCE) -> T:
    """Call `ask`, and while the Hub answers 429, again for up to `patience` seconds of waiting."""
    backoff = 0.5
    while True:
        try:
            return ask()
        except Exception as error:
            if (told := _told_to_wait(error)) is None or (wait := max(told, backoff)) > patience:
                raise
        log.warning("The Hub's rate limit is reached. Trying again in %g s.", wait)
        time.sleep(wait)
        patience, backoff = patience - wait, min(2 * backoff, 60)


def _told_to_wait(error: BaseException | None) -> float | None:
    """The seconds that a 429 behind `error` asks for, or None if there was no 429."""
    from huggingface_hub.utils._http import parse_ratelimit_headers

    while error is not None:
        response: Any = getattr(error, "response", None)
        if getattr(response, "status_code", None) == 429:
            if (limit := parse_ratelimit_headers(response.headers)) and not limit.remaining:
                return limit.reset_in_seconds + 1
            after = response.headers.get("Retry-After", "")
            return int(after) if after.isdecimal() else 0
        error = error.__cause__ or error.__context__
    return None


def has_other_ranks() -> bool:
    sizes = (os.environ.get(name, "") for name in ("WORLD_SIZE", "SLURM_NTASKS"))
    return _group_store() is not None or any(size.isdecimal() and int(size) > 1 for size in sizes)


def once_per_job(question: object, ask: Callable[[], Any], cache: Path) -> Any:
    """The JSON that `ask` gives on whichever rank needs it first. No other rank has to call."""
    key = digest_of(["answer", question])
    if (store := _group_store()) is not None:
        return _through_group(store, f"lm-datamodules/{key}", ask)
    if has_other_ranks():
        return _through_cache(cache / "listings" / f"{key}.json", ask)
    return ask()


def _group_store() -> Any:
    # Without torch there is no group, and importing it takes seconds.
    dist = sys.modules.get("torch.distributed")
    if dist is None or not dist.is_available() or not dist.is_initialized():
        return None
    return dist.distributed_c10d._get_default_store() if dist.get_world_size() > 1 else None


def _through_group(store: Any, key: str, ask: Callable[[], Any]) -> Any:
    def publish(outcome: object) -> None:
        content = json.dumps(outcome).encode()
        starts = range(0, len(content), _VALUE_BYTES)
        for number, start in enumerate(starts):
            store.set(f"{key}/{number}", content[start : start + _VALUE_BYTES])
        store.set(f"{key}/count", str(len(starts)))

    if store.add(key, 1) == 1:
        try:
            answer = ask()
        except BaseException as error:
            publish({"error": str(error) if isinstance(error, UserError) else first_line(error)})
            raise
        publish({"answer": answer})
    # Polled, since a rate limit can outlast the store's own timeout.
    while not store.check([f"{key}/count"]):
        time.sleep(0.1)
    count = int(store.get(f"{key}/count"))
    outcome = json.loads(b"".join(store.get(f"{key}/{number}") for number in range(count)))
    if "error" in outcome:
        raise UserError(outcome["error"])
    return outcome["answer"]


def _through_cache(path: Path, ask: Callable[[], Any]) -> Any:
    """For ranks with no process group yet. With a read-only cache, each has to ask."""
    with ExitStack() as held:
        with suppress(OSError):
            make_cache_folder(path.parent)
            held.enter_context(lock_for(path))
        if (known := read_json(path)) is None or known["time"] < _JOB_START:
            known = {"format": 1, "answer": ask(), "time": time.time()}
            with suppress(OSError):
                write_json(path, known)
    return known["answer"]
