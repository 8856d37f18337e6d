"""RedPajama."""

from .hub import HubCorpus, HubDataModule


class _RedPajama(HubCorpus):
    _is_ordered_by_source = True


class RedPajamaDM(HubDataModule):
    """The one-billion-token sample of RedPajama-1T (Together, 2023), from a mirror.

    It is ordered by source, so a limit on tokens always takes a sample from all of it.
    """

    corpus = _RedPajama("liang2kl/RedPajama-Data-1T-Sample-Backup")
