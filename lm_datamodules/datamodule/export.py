"""From a DataModule to what its export is made of."""

import os
from concurrent.futures import Executor
from typing import TYPE_CHECKING

from ..errors import UserError, check_choice
from ..reporting import log
from ..tokens.export.manifest import folder_at
from ..tokens.export.writing import FORMATS, Original, export_corpus, export_mixture
from .feeds import CorpusFeed, MixedFeed
from .hparams import plain

if TYPE_CHECKING:
    from .module import LMDataModule


def export_data(
    data: "LMDataModule",
    destination: str | os.PathLike[str],
    layout: str,
    executor: Executor | None,
) -> None:
    check_choice("format", layout, FORMATS)
    if not isinstance(destination, str | os.PathLike) or destination == "":
        raise UserError(f"destination={destination!r} is not valid. Pass a folder or a URL.")
    feed, folder = data._feed, folder_at(destination, data.storage_options)
    try:
        if isinstance(feed, MixedFeed):
            sources = {name: _original(source) for name, source in feed.sources.items()}
            export_mixture(sources, folder, layout, executor)
        else:
            export_corpus(_original(feed), folder, layout, executor)
    except OSError as error:
        if isinstance(error, UserError):
            raise
        raise UserError(
            f"The export to {folder} stopped: {error}. Once that is mended, run it again: "
            "finished work is kept."
        ) from error
    log.info("Exported to %s", folder)


def _original(feed: CorpusFeed) -> Original:
    rows = {"seq_len": feed.options.seq_len, "batch_format": feed.options.batch_format}
    rows |= {"chunking": plain(feed.training), "eval_chunking": plain(feed.evaluation)}
    return Original(feed.say.name, feed.corpus, rows)
