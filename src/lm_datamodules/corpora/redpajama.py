"""RedPajama."""

from ..store import TokenStore
from .hub import HubCorpus, HubDataModule


class RedPajamaDM(HubDataModule):
    """The one-billion-token sample of RedPajama-1T (Together, 2023), from a mirror."""

    corpus = HubCorpus("liang2kl/RedPajama-Data-1T-Sample-Backup")

    def _bias_of_first(self, split: str, kept: TokenStore) -> str:
        return "RedPajama's sample was published ordered by source, so they may miss most sources."
