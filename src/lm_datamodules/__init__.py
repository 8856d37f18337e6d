"""Language-model data and perplexity for PyTorch Lightning."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .chunking import Packed
    from .corpora.text_files import TextFilesDM
    from .corpora.wikitext import WikiTextDM
    from .datamodule import LMDataModule
    from .model import CausalLM
    from .perplexity.callback import PerplexityCallback
    from .perplexity.evaluate import evaluate_perplexity
    from .perplexity.metric import TokenPerplexity
    from .perplexity.slices import load_slice

# Names are imported on first use: torch and Lightning take seconds to load.
_MODULES = {
    "CausalLM": "model",
    "LMDataModule": "datamodule",
    "Packed": "chunking",
    "PerplexityCallback": "perplexity.callback",
    "TextFilesDM": "corpora.text_files",
    "TokenPerplexity": "perplexity.metric",
    "WikiTextDM": "corpora.wikitext",
    "evaluate_perplexity": "perplexity.evaluate",
    "load_slice": "perplexity.slices",
}

__all__ = [
    "CausalLM",
    "LMDataModule",
    "Packed",
    "PerplexityCallback",
    "TextFilesDM",
    "TokenPerplexity",
    "WikiTextDM",
    "evaluate_perplexity",
    "load_slice",
]


def __dir__() -> list[str]:
    return __all__


if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
