"""A perplexity, with what is needed to repeat it."""

import json
import math
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import InitVar, asdict, dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from tabulate import tabulate

from ..errors import UserError
from ..terminal import printable
from ..tokenization import Tokenizer
from .breakdown import Breakdown, GroupScore, Passage, exp
from .protocols import Cut
from .windows import Floats

Result = TypeVar("Result", bound=Any)

# The columns of a table for reading, and their formats. Text has none.
_COLUMNS = {
    "model": "",
    "slice": "",
    "group": "",
    "perplexity": ".4f",
    "loss": ".4f",
    "loss_interval": ".4f",
    "word_perplexity": ".4f",
    "bits_per_byte": ".4f",
    "loss_difference": "+.6f",
    "loss_difference_interval": "+.6f",
    "kl": ".4g",
    "kl_p99": ".4g",
    "top1_agreement": ".2%",
    "tokens": ",",
    "seq_len": "d",
    "stride": "d",
    "digest": "",
    "task": "",
    "shots": "d",
    "questions": "s",
    "metric": "",
    "value": ".4f",
    "stderr": ".4f",
    "difference": "+.4f",
    "difference_interval": "+.4f",
}
# What Markdown could act on. An underscore inside a word is safe.
_MARKUP = re.compile(r"[\\`*\[\]<>|~&$@#:]|(?<![^\W_])_|_(?![^\W_])|(?<=www)\.")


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
        reference_result: The reference's own score on the same windows.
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
    reference_result: "PerplexityResult | None" = field(default=None, repr=False, compare=False)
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


class Results(dict[str, Result]):
    """A dict of results by name."""

    def to_json(self) -> str:
        """Every field of each result, by name. JSON has no infinity or NaN, so those are null."""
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


class PerplexityResults(Results[PerplexityResult]):
    """A dict of results by slice. `print` shows it as a table."""

    def __str__(self) -> str:
        return table([vars(result) | {"model": None} for result in self.values()])


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


def result_of(
    scores: Floats, cut: Cut, tokenizer: Tokenizer, fields: Mapping[str, Any]
) -> PerplexityResult:
    """From what `score` gave for the cut's windows, and the fields that say how it was made."""
    windows, losses = cut.windows, scores[0]
    parts, total, count = Breakdown(cut, tokenizer, losses), float(losses.sum()), len(losses)
    loss = total / count
    spread = max(float(np.square(losses).sum()) / count - loss * loss, 0.0)
    size, words = cut.bytes_and_words or (None, None)
    scored_bytes = size or parts.bytes
    own = {**fields, **dict.fromkeys(("model", "reference", "precision", "device"))}
    baseline = result_of(scores[1:2], cut, tokenizer, own) if len(scores) > 1 else None
    return PerplexityResult(
        perplexity=exp(loss),
        loss=loss,
        loss_stderr=math.sqrt(spread / (count - 1)) if count > 1 else math.nan,
        tokens=count,
        word_perplexity=exp(total / words) if words else None,
        byte_perplexity=exp(total / size) if size else None,
        bits_per_byte=total / scored_bytes / math.log(2) if scored_bytes else None,
        windows=len(windows),
        seq_len=windows.seq_len,
        start_with_bos=windows.bos is not None,
        digest=windows.digest(),
        loss_interval=parts.estimate(losses).interval,
        loss_by_position=parts.loss_by_position,
        by_group=parts.by_group,
        reference_result=baseline,
        _parts=parts,
        **fields,
        **(_comparison(scores, parts) if len(scores) > 1 else {}),
    )


def _comparison(scores: Floats, parts: Breakdown) -> dict[str, Any]:
    losses, reference_losses, kl, agreement = scores
    with np.errstate(invalid="ignore"):  # The caller says what is wrong.
        difference = parts.estimate(losses - reference_losses)
        median, p99 = np.quantile(kl, [0.5, 0.99]).tolist()
    return {
        "kl": float(kl.mean()),
        "kl_median": median,
        "kl_p99": p99,
        "kl_max": float(kl.max()),
        "top1_agreement": float(agreement.mean()),
        "loss_difference": difference.mean,
        "loss_difference_stderr": difference.stderr,
        "loss_difference_interval": difference.interval,
    }


def table(rows: Sequence[Mapping[str, Any]], markdown: bool = False) -> str:
    """The fields of results as a table, without the columns that no row has."""
    names = [name for name in _COLUMNS if any(row.get(name) is not None for row in rows)]
    cells = [[_cell(row.get(name), _COLUMNS[name], markdown) for name in names] for row in rows]
    sides = ["right" if _COLUMNS[name] else "left" for name in names]
    style = "pipe" if markdown else "plain"
    return tabulate(cells, names, style, disable_numparse=True, colalign=sides)


def models_by_slices(rows: Sequence[Mapping[str, Any]], markdown: bool = False) -> str:
    """The perplexities alone, with a row for each model and a column for each slice."""
    values = {(row["model"], row["slice"]): row["perplexity"] for row in rows if not row["group"]}
    models, slices = (list(dict.fromkeys(names)) for names in zip(*values, strict=True))
    grid = [(model, [values.get((model, name)) for name in slices]) for model in models]
    cells = [[_cell(m, "", markdown), *(_cell(v, ".4f", markdown) for v in row)] for m, row in grid]
    names = ["model", *(_cell(name, "", markdown) for name in slices)]
    sides, style = ["left", *["right"] * len(slices)], "pipe" if markdown else "plain"
    return tabulate(cells, names, style, disable_numparse=True, colalign=sides)


def _cell(value: Any, spec: str, markdown: bool) -> str:
    if isinstance(value, list):
        return " to ".join(format(end, spec) for end in value)
    text = "-" if value is None else printable(format(value, spec))
    return _MARKUP.sub(r"\\\g<0>", text) if markdown else text
