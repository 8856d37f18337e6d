"""FineWeb-Edu."""

from .hub import HubCorpus, HubDataModule


class FineWebEduDM(HubDataModule):
    """The ten-billion-token sample of educational web pages (Penedo et al., 2024; ODC-By)."""

    corpus = HubCorpus("HuggingFaceFW/fineweb-edu", "sample-10BT")
