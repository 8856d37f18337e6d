"""obstore's asynchronous range reads, and nothing else."""

from typing import Any

from obstore.store import S3Store

PACKAGES = ("obstore",)


async def open_client(bucket: str, endpoint: str, concurrency: int) -> Any:
    store = S3Store(bucket, endpoint=endpoint, client_options={"allow_http": True})
    return lambda key, start, stop: store.get_range_async(key, start=start, end=stop)
