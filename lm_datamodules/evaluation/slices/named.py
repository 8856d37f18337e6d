"""The slices that have names."""

from ...tokens.hub_corpus import HubCorpus
from . import gptq, harness
from .base import Protocol
from .llamacpp import LlamaCpp
from .stream import Stream
from .texts import WIKITEXT_TEST

_C4 = HubCorpus("NeelNanda/c4-10k")
_PG19 = HubCorpus("emozilla/pg19", splits={"val": "validation"})

SLICES: dict[str, Protocol] = {
    protocol.name: protocol
    for protocol in (
        Stream("wikitext", WIKITEXT_TEST, "\n\n"),
        Stream("c4", _C4, " ", special_tokens=True, rows=5000, windows=100),
        Stream("pg19", _PG19, " ", special_tokens=True, rows=5, windows=100),
        gptq.GptqStream("gptq-wikitext2", WIKITEXT_TEST, "\n\n"),
        gptq.DrawnFromRows("gptq-c4", gptq.C4_VALIDATION, windows=256),
        gptq.GptqStream("gptq-c4-new", gptq.C4_VALIDATION, " ", rows=1100, windows=256),
        harness.Harness("harness-wikitext", harness.PAGES),
        LlamaCpp("llamacpp-wikitext", WIKITEXT_TEST),
    )
}
DEFAULT_SLICES = ("wikitext", "c4", "pg19")
