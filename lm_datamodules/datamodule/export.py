"""From a DataModule to what its export is made of."""

import os
from concurrent.futures import Executor

from ..errors import UserError, check_choice
from ..loading.mixture import DataSource, Mixture
from ..loading.serialization import serialize
from ..reporting import log
from ..tokens import TokenStore
from ..tokens.export import FORMATS, Original, export_corpus, export_mixture
from ..tokens.export_format import ROW_OPTIONS, folder_at


def export_data(
    mixture: Mixture,
    destination: str | os.PathLike[str],
    layout: str,
    executor: Executor | None,
) -> None:
    check_choice("format", layout, FORMATS)
    if not isinstance(destination, str | os.PathLike) or destination == "":
        raise UserError(f"destination={destination!r} is not valid. Pass a folder or a URL.")
    folder = folder_at(destination, mixture.options.storage_options)
    sources = {name: _original(source) for name, source in mixture.sources.items()}
    if mixture.options.filters or any(
        one.options.filters or one.corpus.saved_files or one.corpus.other_files
        for one in mixture.sources.values()
    ):
        # A fresh look at the files, as for the other splits.
        jobs = {name: one.job.building_with(one.job.build) for name, one in sources.items()}
        stores = {
            n: TokenStore.joined(j.train_stores(executor))
            for n, j in jobs.items()
            if "train" in j.split_ranges
        }
        filtering = mixture.filtering(stores, executor)
        for name in stores:
            sources[name].kept = filtering.store(name)
    try:
        if "" in sources:
            export_corpus(sources[""], folder, layout, executor)
        else:
            export_mixture(sources, folder, layout, executor)
    except OSError as error:
        if isinstance(error, UserError):
            raise
        raise UserError(
            f"The export to {folder} stopped: {error}. Once that is mended, run it again: "
            "finished work is kept."
        ) from error
    log.info("Exported to %s", folder)


def _original(source: DataSource) -> Original:
    rows = {name: serialize(one) for name in ROW_OPTIONS if (one := getattr(source.options, name))}
    return Original(source.log.name, source.corpus, rows)
