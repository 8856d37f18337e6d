"""OpenWebText."""

from ..datamodule.signature import generated_init
from .hub import HubCorpus, HubDataModule


@generated_init(kw_only=True)
class OpenWebTextDM(HubDataModule):
    """Web pages linked from Reddit (Gokaslan and Cohen, 2019), with 10% held out."""

    corpus = HubCorpus("Skylion007/openwebtext")

    split_seed: int = 42
