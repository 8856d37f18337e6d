"""litdata: chunks of 64 MB, and its resumable loader of token blocks."""

from pathlib import Path
from typing import Any

import obstore.store  # noqa: F401  (it would import this while the clock runs)
from litdata import StreamingDataLoader, StreamingDataset, TokensLoader
from litdata.streaming import Cache, downloader

from ..contenders.tuning import hf_batch
from .corpus import BATCH_SIZE, SEQ_LEN, blocks

PACKAGES = ("litdata", "boto3")

# Its fastest downloader has no setting for a server without TLS.
downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = True


def write(folder: Path) -> None:
    """With the writer behind `optimize`, which spares it the worker processes."""
    folder.mkdir()
    writer = Cache(str(folder), chunk_bytes="64MB", item_loader=TokensLoader())
    for index, block in enumerate(blocks()):
        writer[index] = block.ravel()
    writer.done()
    writer.merge()


def open_loader(url: str, cache: str, state: Any) -> tuple[Any, Any]:
    rows = StreamingDataset(url, cache, TokensLoader(SEQ_LEN), shuffle=True)
    loader = StreamingDataLoader(rows, batch_size=BATCH_SIZE, drop_last=True, collate_fn=hf_batch)
    if state:
        loader.load_state_dict(state)
    return iter(loader), loader.state_dict
