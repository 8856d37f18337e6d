"""OpenWebText."""

from dataclasses import dataclass

from .hub import HubCorpus, HubDataModule


@dataclass(kw_only=True, eq=False, repr=False)
class OpenWebTextDM(HubDataModule):
    """Web pages linked from Reddit (Gokaslan and Cohen, 2019), with 10% held out."""

    corpus = HubCorpus("Skylion007/openwebtext")

    split_seed: int = 42
