"""TinyStories."""

from .hub import HubCorpus, HubDataModule


class TinyStoriesDM(HubDataModule):
    """Short stories in a small child's vocabulary (Eldan and Li, 2023; CDLA-Sharing-1.0)."""

    corpus = HubCorpus("roneneldan/TinyStories", splits={"train": "train", "val": "validation"})
