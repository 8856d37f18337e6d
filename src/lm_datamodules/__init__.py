"""Language-model data and perplexity for PyTorch Lightning."""

from importlib import import_module
from typing import TYPE_CHECKING

from . import short_names

if TYPE_CHECKING:
    from .chunking import BestFit, Packed, PerDocument, Sliding
    from .corpora.babylm import BabyLMDM
    from .corpora.bookcorpus import BookCorpusDM
    from .corpora.c4 import C4DM
    from .corpora.fineweb_edu import FineWebEduDM
    from .corpora.hub import HubCorpus, HubDataModule
    from .corpora.huggingface import HuggingFaceDM
    from .corpora.mixture import MixtureDM
    from .corpora.openwebtext import OpenWebTextDM
    from .corpora.pg19 import PG19DM
    from .corpora.prompts import PromptDM
    from .corpora.redpajama import RedPajamaDM
    from .corpora.shakespeare import ShakespeareDM
    from .corpora.text_files import TextFilesDM
    from .corpora.tinystories import TinyStoriesDM
    from .corpora.token_files import TokenFilesDM
    from .corpora.wikitext import WikiTextDM
    from .datamodule import LMDataModule
    from .isolation.probe import keep_documents_apart
    from .model import CausalLM
    from .perplexity.calibration import calibration_samples
    from .perplexity.callback import PerplexityCallback
    from .perplexity.evaluate import evaluate_perplexity
    from .perplexity.metric import TokenPerplexity
    from .perplexity.result import PerplexityResult, PerplexityResults
    from .perplexity.slices import Slice, load_slice

# Names are imported on first use: torch and Lightning take seconds to load.
_MODULES = {
    "C4DM": "corpora.c4",
    "PG19DM": "corpora.pg19",
    "BabyLMDM": "corpora.babylm",
    "BestFit": "chunking",
    "BookCorpusDM": "corpora.bookcorpus",
    "CausalLM": "model",
    "FineWebEduDM": "corpora.fineweb_edu",
    "HubCorpus": "corpora.hub",
    "HubDataModule": "corpora.hub",
    "HuggingFaceDM": "corpora.huggingface",
    "LMDataModule": "datamodule",
    "MixtureDM": "corpora.mixture",
    "OpenWebTextDM": "corpora.openwebtext",
    "Packed": "chunking",
    "PerDocument": "chunking",
    "PerplexityCallback": "perplexity.callback",
    "PerplexityResult": "perplexity.result",
    "PerplexityResults": "perplexity.result",
    "PromptDM": "corpora.prompts",
    "RedPajamaDM": "corpora.redpajama",
    "ShakespeareDM": "corpora.shakespeare",
    "Slice": "perplexity.slices",
    "Sliding": "chunking",
    "TextFilesDM": "corpora.text_files",
    "TinyStoriesDM": "corpora.tinystories",
    "TokenFilesDM": "corpora.token_files",
    "TokenPerplexity": "perplexity.metric",
    "WikiTextDM": "corpora.wikitext",
    "calibration_samples": "perplexity.calibration",
    "evaluate_perplexity": "perplexity.evaluate",
    "keep_documents_apart": "isolation.probe",
    "load_slice": "perplexity.slices",
}

__all__ = [
    "C4DM",
    "PG19DM",
    "BabyLMDM",
    "BestFit",
    "BookCorpusDM",
    "CausalLM",
    "FineWebEduDM",
    "HubCorpus",
    "HubDataModule",
    "HuggingFaceDM",
    "LMDataModule",
    "MixtureDM",
    "OpenWebTextDM",
    "Packed",
    "PerDocument",
    "PerplexityCallback",
    "PerplexityResult",
    "PerplexityResults",
    "PromptDM",
    "RedPajamaDM",
    "ShakespeareDM",
    "Slice",
    "Sliding",
    "TextFilesDM",
    "TinyStoriesDM",
    "TokenFilesDM",
    "TokenPerplexity",
    "WikiTextDM",
    "calibration_samples",
    "evaluate_perplexity",
    "keep_documents_apart",
    "load_slice",
]


def __dir__() -> list[str]:
    return __all__


if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


def _import_all() -> None:
    for module in _MODULES.values():
        import_module(f"{__name__}.{module}")


short_names.when_lightning_cli_is_imported(_import_all)
