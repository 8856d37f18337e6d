"""RedPajama."""

from ..store import TokenStore
from .hub import HubCorpus, HubDataModule


class _RedPajama(HubCorpus):
    def _bias_of_first(self, origin: str, kept: TokenStore) -> str:
        return "RedPajama's sample was published ordered by source, so they may miss most sources."


class RedPajamaDM(HubDataModule):
    """The one-billion-token sample of RedPajama-1T (Together, 2023), from a mirror."""

    corpus = _RedPajama("liang2kl/RedPajama-Data-1T-Sample-Backup")
