"""A perplexity, with what is needed to repeat it."""

import json
import math
import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import NamedTuple, Self

import torch

from ..errors import UserError
from ..reporting import printable
from .scorer import LossSums
from .slices.base import Cut, Request
from .slices.texts import Origin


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
        loss_stderr: The standard error of `loss`, taking tokens as independent.
        tokens: How many targets were scored.
        word_perplexity: exp of the summed loss per word. None unless the protocol counts words.
        byte_perplexity: The same per byte of UTF-8.
        bits_per_byte: The base-2 logarithm of `byte_perplexity`.
        windows: How many windows were scored.
        seq_len: The window length.
        stride: As it was asked for.
        max_windows: As it was asked for.
        start_with_bos: Whether every window started with an unscored BOS.
        repo: Where the text came from.
        revision: The repository's commit. None for text that is not on the Hub.
        tokenizer: The tokenizer's name.
        digest: 16 hex digits of the sha256 of the windows' ids, as little-endian int64.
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

    def __str__(self) -> str:
        return str(PerplexityResults({self.slice: self}))

    @classmethod
    def _from_sums(cls, sums: LossSums, setting: Setting, cut: Cut) -> Self:
        windows = cut.windows
        count = windows.targets
        loss = sums.loss / count
        spread = max(sums.squares / count - loss * loss, 0.0)
        size, words = cut.bytes_and_words or (None, None)
        return cls(
            slice=setting.name,
            perplexity=_exp(loss),
            loss=loss,
            loss_stderr=math.sqrt(spread / (count - 1)) if count > 1 else math.nan,
            tokens=count,
            word_perplexity=_exp(sums.loss / words) if words else None,
            byte_perplexity=_exp(sums.loss / size) if size else None,
            bits_per_byte=sums.loss / size / math.log(2) if size else None,
            windows=len(windows),
            seq_len=windows.seq_len,
            stride=setting.request.stride,
            max_windows=setting.request.max_windows,
            start_with_bos=windows.bos is not None,
            repo=setting.origin.repo,
            revision=setting.origin.revision,
            tokenizer=setting.tokenizer,
            digest=windows.digest(),
        )


# The table's fields and their formats. One that no result has is left out.
_COLUMNS = {
    "slice": "",
    "perplexity": ".4f",
    "loss": ".4f",
    "loss_stderr": ".4f",
    "word_perplexity": ".4f",
    "bits_per_byte": ".4f",
    "tokens": ",",
    "seq_len": "d",
    "stride": "d",
    "digest": "",
}


class PerplexityResults(dict[str, PerplexityResult]):
    """A dict of results by slice. `print` shows it as a table."""

    def __str__(self) -> str:
        columns = []
        for name, spec in _COLUMNS.items():
            values = [getattr(result, name) for result in self.values()]
            if any(value is not None for value in values):
                cells = [name, *("-" if v is None else printable(format(v, spec)) for v in values)]
                pad, width = str.rjust if spec else str.ljust, max(map(len, cells))
                columns.append([pad(cell, width) for cell in cells])
        return "\n".join("  ".join(row).rstrip() for row in zip(*columns, strict=True))

    def to_json(self) -> str:
        """Every field of each result, by slice. JSON has no infinity or NaN, so those are null."""
        plain = {
            name: {
                key: None if isinstance(value, float) and not math.isfinite(value) else value
                for key, value in asdict(result).items()
            }
            for name, result in self.items()
        }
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


def _exp(value: float) -> float:
    # math.exp would raise on a model that has diverged.
    return torch.tensor(value, dtype=torch.float64).exp().item()
