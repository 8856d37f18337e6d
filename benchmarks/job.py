"""What the harness asks of a worker process, and what it gets back."""

from dataclasses import dataclass


class BenchmarkError(Exception):
    """The run cannot go on, or its figures would mean nothing."""


@dataclass(frozen=True)
class Corpus:
    """Documents in files that differ only in suffix: `.jsonl` and `.parquet`."""

    stem: str
    documents: int
    megabytes: float


@dataclass(frozen=True)
class Job:
    """One measurement. It holds plain values, so that any interpreter can take it."""

    measure: str
    contender: str
    corpus: Corpus
    # A folder that `AutoTokenizer` loads.
    tokenizer: str
    # Where the contender writes. It starts empty, unless the measure reuses prepared data.
    output: str
    cores: int
    file_format: str = "jsonl"
    seq_len: int = 1024
    batch_size: int = 32
    num_workers: int = 0

    @property
    def path(self) -> str:
        """The file to prepare."""
        return f"{self.corpus.stem}.{self.file_format}"


@dataclass(frozen=True)
class Outcome:
    """A measured value, and the tokens that the contender made on the way."""

    value: float
    tokens: int
    digest: str
    versions: dict[str, str]
