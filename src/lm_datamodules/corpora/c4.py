"""C4."""

from ..datamodule.splits import Share
from ..datamodule.text import DEFAULT_EVAL_TOKENS
from .hub import HubCorpus, HubDataModule


class C4DM(HubDataModule):
    """Cleaned English web pages (Raffel et al., 2020; ODC-By). All of it is 300 GB.

    Validation takes the first 10 million tokens, unless `max_eval_tokens` says otherwise.
    """

    corpus = HubCorpus("allenai/c4", "en", splits={"train": "train", "val": "validation"})

    def _default_eval_tokens(self, share: Share) -> int:
        return DEFAULT_EVAL_TOKENS
