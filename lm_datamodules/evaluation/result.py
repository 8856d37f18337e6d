"""A perplexity, with what is needed to repeat it."""

import json
import math
import os
from dataclasses import InitVar, asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from ..errors import UserError
from .breakdown import Breakdown, GroupScore, Passage
from .intervals import clustered_mean
from .protocols import Cut, Request
from .provenance import Provenance, versions
from .scorer import Scores
from .table import aligned, shown
from .texts import Origin
from .windows import Ints


class Setting(NamedTuple):
    """How a slice's windows came about."""

    name: str
    origin: Origin
    request: Request
    tokenizer: str


@dataclass(frozen=True)
class PerplexityResult:
    """One slice's score. `print` shows it as a table.

    Attributes:
        slice: The slice's name.
        perplexity: exp of `loss`.
        loss: The mean negative log-probability of a target, in nats.
        loss_stderr: The standard error of `loss`, taking tokens as independent as llama.cpp does.
            To compare models, use `loss_interval`.
        tokens: How many targets were scored.
        word_perplexity: exp of the summed loss per word. None unless the protocol counts words.
        byte_perplexity: The same per byte of UTF-8.
        bits_per_byte: The summed loss in bits, per byte of UTF-8 that the targets stand for.
        windows: How many windows were scored.
        seq_len: The window length.
        stride: As it was asked for.
        max_windows: As it was asked for.
        start_with_bos: Whether every window started with an unscored BOS.
        repo: Where the text came from.
        revision: The repository's commit. None for text that is not on the Hub.
        tokenizer: The tokenizer's name.
        digest: 16 hex digits of the sha256 of the windows' ids, as little-endian int64.
        loss_interval: `[low, high]`, a 95% interval for `loss`, clustered by window, or by
            document where windows share one. None for a single window.
        kl: The mean of KL(reference ‖ model) over targets, in nats. None with no reference.
        kl_median: Its median over targets.
        kl_p99: Its 99th percentile.
        kl_max: Its maximum.
        top1_agreement: The share of targets for which both models' likeliest token is the same.
        loss_difference: `loss` less the reference's.
        loss_difference_stderr: Its standard error, from paired differences, clustered likewise.
        loss_difference_interval: `[low, high]`, its 95% interval.
        loss_by_position: The mean loss at each position of the window.
        by_group: The loss of each group of documents.
        model: Where the model came from, or its class.
        reference: The same for the reference.
        precision: The types of the model's weights, and any autocast.
        device: The kind of device that the model ran on.
        batch_size: Windows in each forward pass.
        versions: Of this package, PyTorch and Transformers.
    """

    slice: str
    perplexity: float
    loss: float
    loss_stderr: float
    tokens: int
    word_perplexity: float | None
    byte_perplexity: float | None
    bits_per_byte: float | None
    windows: int
    seq_len: int
    stride: int | None
    max_windows: int | None
    start_with_bos: bool
    repo: str
    revision: str | None
    tokenizer: str
    digest: str
    loss_interval: list[float] | None = field(default=None, hash=False)
    kl: float | None = None
    kl_median: float | None = None
    kl_p99: float | None = None
    kl_max: float | None = None
    top1_agreement: float | None = None
    loss_difference: float | None = None
    loss_difference_stderr: float | None = None
    loss_difference_interval: list[float] | None = field(default=None, hash=False)
    loss_by_position: list[float] = field(default_factory=list, repr=False, compare=False)
    by_group: dict[str, GroupScore] = field(default_factory=dict, repr=False, compare=False)
    # Equal scores are equal results, whatever made them.
    model: str | None = field(default=None, compare=False)
    reference: str | None = field(default=None, compare=False)
    precision: str | None = field(default=None, compare=False)
    device: str | None = field(default=None, compare=False)
    batch_size: int | None = field(default=None, compare=False)
    versions: dict[str, str] | None = field(default=None, compare=False)
    # It holds the text, so it is an attribute but not a field, and `asdict` leaves it out.
    _parts: InitVar[Breakdown | None] = None

    def __post_init__(self, _parts: Breakdown | None) -> None:
        vars(self)["_parts"] = _parts

    @property
    def by_window(self) -> list[Passage]:
        """The loss of each window, with its text. It is not saved."""
        parts: Breakdown | None = vars(self)["_parts"]
        return parts.by_window if parts else []

    @property
    def by_document(self) -> list[Passage]:
        """The loss of each document, with its text. It is not saved."""
        parts: Breakdown | None = vars(self)["_parts"]
        return parts.by_document if parts else []

    def __str__(self) -> str:
        return str(PerplexityResults({self.slice: self}))

    @classmethod
    def _from_scores(
        cls,
        sums: Scores,
        setting: Setting,
        cut: Cut,
        parts: Breakdown,
        provenance: Provenance,
        batch_size: int,
    ) -> Self:
        windows = cut.windows
        count = windows.targets
        loss = sums.loss / count
        spread = max(sums.squares / count - loss * loss, 0.0)
        size, words = cut.bytes_and_words or (None, None)
        scored_bytes = size or parts.bytes
        mean = clustered_mean(sums.window_sums(sums.losses), sums.counts, parts.clusters)
        return cls(
            slice=setting.name,
            perplexity=_exp(loss),
            loss=loss,
            loss_stderr=math.sqrt(spread / (count - 1)) if count > 1 else math.nan,
            tokens=count,
            word_perplexity=_exp(sums.loss / words) if words else None,
            byte_perplexity=_exp(sums.loss / size) if size else None,
            bits_per_byte=sums.loss / scored_bytes / math.log(2) if scored_bytes else None,
            windows=len(windows),
            seq_len=windows.seq_len,
            stride=setting.request.stride,
            max_windows=setting.request.max_windows,
            start_with_bos=windows.bos is not None,
            repo=setting.origin.repo,
            revision=setting.origin.revision,
            tokenizer=setting.tokenizer,
            digest=windows.digest(),
            loss_interval=mean.interval,
            loss_by_position=parts.loss_by_position,
            by_group=parts.by_group,
            _parts=parts,
            batch_size=batch_size,
            versions=versions(),
            **provenance._asdict(),
            **_comparison(sums, parts.clusters),
        )


def _comparison(scores: Scores, clusters: Ints) -> dict[str, Any]:
    if scores.reference_losses is None or scores.kl is None or scores.agreement is None:
        return {}
    with np.errstate(invalid="ignore"):  # The caller says what is wrong.
        differences = scores.window_sums(scores.losses - scores.reference_losses)
        median, p99 = np.quantile(scores.kl, [0.5, 0.99]).tolist()
    difference = clustered_mean(differences, scores.counts, clusters)
    return {
        "kl": float(scores.kl.mean()),
        "kl_median": median,
        "kl_p99": p99,
        "kl_max": float(scores.kl.max()),
        "top1_agreement": float(scores.agreement.mean()),
        "loss_difference": difference.mean,
        "loss_difference_stderr": difference.stderr,
        "loss_difference_interval": difference.interval,
    }


# The table's fields and their formats. One that no result has is left out.
_COLUMNS = {
    "slice": "",
    "perplexity": ".4f",
    "loss": ".4f",
    "loss_interval": ".4f",
    "word_perplexity": ".4f",
    "bits_per_byte": ".4f",
    "kl": ".6f",
    "top1_agreement": ".4f",
    "loss_difference": "+.6f",
    "loss_difference_interval": "+.6f",
    "tokens": ",",
    "seq_len": "d",
    "stride": "d",
    "digest": "",
}


class PerplexityResults(dict[str, PerplexityResult]):
    """A dict of results by slice. `print` shows it as a table."""

    def __str__(self) -> str:
        return aligned(shown([vars(result) for result in self.values()], _COLUMNS), _COLUMNS)

    def to_json(self) -> str:
        """Every field of each result, by slice. JSON has no infinity or NaN, so those are null."""
        plain = {name: _plain(asdict(result)) for name, result in self.items()}
        return json.dumps(plain, indent=2)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write `to_json()` to a file, making its folder if need be."""
        file = Path(path).expanduser()
        try:
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(self.to_json() + "\n")
        except OSError as error:
            raise UserError(
                f"{file} cannot be written ({error.strerror}). Pass another."
            ) from error


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _exp(value: float) -> float:
    # math.exp would raise on a model that has diverged.
    return torch.tensor(value, dtype=torch.float64).exp().item()
