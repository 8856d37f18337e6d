"""RedPajama."""

from .hub import HubCorpus, HubDataModule


class RedPajamaDM(HubDataModule):
    """The one-billion-token sample of RedPajama-1T (Together, 2023), from a mirror."""

    corpus = HubCorpus("liang2kl/RedPajama-Data-1T-Sample-Backup")
