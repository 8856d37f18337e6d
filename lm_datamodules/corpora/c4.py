"""C4."""

from ..tokens.tokenized import HELD_OUT_TOKENS
from .hub import HubCorpus, HubDataModule


class _C4(HubCorpus):
    is_c4 = True

    def _eval_tokens(self, for_held_out: int | None) -> int:
        return HELD_OUT_TOKENS


class C4DM(HubDataModule):
    """Cleaned English web pages (Raffel et al., 2020; ODC-By). All of it is 300 GB.

    Validation takes the first 10 million tokens, unless `max_eval_tokens` says otherwise.
    """

    corpus = _C4("allenai/c4", "en", splits={"train": "train", "val": "validation"})
