"""OpenWebText."""

from typing import ClassVar

from .hub import HubCorpus, HubDataModule


class OpenWebTextDM(HubDataModule):
    """Web pages linked from Reddit (Gokaslan and Cohen, 2019), with 10% held out."""

    corpus = HubCorpus("Skylion007/openwebtext")

    _defaults: ClassVar = {"split_seed": 42}
