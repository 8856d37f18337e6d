"""fsspec's asynchronous range reads from S3, and nothing else."""

from typing import Any

from s3fs import S3FileSystem

PACKAGES = ("s3fs", "aiobotocore")


async def open_client(bucket: str, endpoint: str, concurrency: int) -> Any:
    pool = {"max_pool_connections": concurrency}
    files = S3FileSystem(asynchronous=True, endpoint_url=endpoint, config_kwargs=pool)
    await files.set_session()
    return lambda key, start, stop: files._cat_file(f"{bucket}/{key}", start=start, end=stop)
