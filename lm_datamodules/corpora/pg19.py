"""PG-19."""

from .hub import HubCorpus, HubDataModule


class PG19DM(HubDataModule):
    """Project Gutenberg books from before 1919, each one a document (Rae et al., 2019)."""

    corpus = HubCorpus(
        "emozilla/pg19", splits={"train": "train", "val": "validation", "test": "test"}
    )
