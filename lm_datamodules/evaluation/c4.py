"""Whether a model is trained on C4, which one of the default slices is taken from."""

from collections.abc import Mapping
from typing import Any

from ..corpora.c4 import C4DM
from ..corpora.mixture import MixtureDM


def has_c4(data: object) -> bool:
    """Whether `data` is C4, or a mixture that trains on it."""
    if not isinstance(data, MixtureDM):
        return isinstance(data, C4DM)
    watched = getattr(data, "_watched_sources", ())
    named = zip(data._merged, _listed(data.sources), strict=True)
    return any(has_c4(source) for name, source in named if name not in watched)


def was_trained_on_c4(checkpoint: Mapping[str, Any]) -> bool:
    """The same for the DataModule of a checkpoint, which files its state under its class."""
    sources = checkpoint.get("datamodule_hyper_parameters", {}).get("sources") or ()
    classes = [one["class_path"] for one in _listed(sources) if isinstance(one, Mapping)]
    return any(str(name).rpartition(".")[2] == C4DM.__name__ for name in (*checkpoint, *classes))


def _listed(sources: Any) -> Any:
    return sources.values() if isinstance(sources, Mapping) else sources
