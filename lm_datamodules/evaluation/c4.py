"""Whether a model is trained on C4, which one of the default slices is taken from."""

from collections.abc import Mapping
from typing import Any

from ..loading.mixture import mixture_of


def has_c4(data: object) -> bool:
    """Whether `data` is C4, or a mixture that trains on it."""
    if (mixture := mixture_of(data)) is None:
        return False
    trained = (one for name, one in mixture.sources.items() if name not in mixture.evaluated_only)
    return any(hasattr(source.corpus.corpus, "is_c4") for source in trained)


def was_trained_on_c4(checkpoint: Mapping[str, Any]) -> bool:
    """The same for the DataModule of a checkpoint, which files its state under its class."""
    sources = checkpoint.get("datamodule_hyper_parameters", {}).get("sources") or ()
    classes = [one["class_path"] for one in _listed(sources) if isinstance(one, Mapping)]
    return any(str(name).rpartition(".")[2] == "C4DM" for name in (*checkpoint, *classes))


def _listed(sources: Any) -> Any:
    return sources.values() if isinstance(sources, Mapping) else sources
