"""What the harness asks of a worker process, and what it gets back."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote

# The variant that prepares the corpus from a single file, and the folder of that file.
ONE_FILE = "one file"


class BenchmarkError(Exception):
    """The run cannot go on, or its figures would mean nothing."""


@dataclass(frozen=True)
class Corpus:
    """A folder that holds the same text in one or more formats."""

    name: str
    documents: int
    megabytes: float
    checksum: str
    repeats_text: bool = False


@dataclass(frozen=True)
class Job:
    """One measurement, in plain values. Its paths hold in a worker, which runs in the scratch."""

    measure: str
    contender: str
    corpus: Corpus
    tokenizer: str
    cores: int
    file_format: str = "jsonl"
    # A way of loading that the contender defines.
    variant: str = ""
    num_workers: int = 0
    seq_len: int = 1024
    batch_size: int = 32

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        """The inverse of `asdict`."""
        return cls(**fields | {"corpus": Corpus(**fields["corpus"])})

    @property
    def files(self) -> list[str]:
        """The files to prepare, in order."""
        folder = Path.cwd() / self.corpus.name / (ONE_FILE if self.variant == ONE_FILE else "")
        return sorted(map(str, folder.glob(f"*.{self.file_format}")))

    @property
    def tokenizer_folder(self) -> Path:
        """What `AutoTokenizer` loads."""
        return tokenizer_folder(Path.cwd(), self.tokenizer)

    @property
    def output_name(self) -> str:
        """The same for all jobs that can share prepared data."""
        parts = self.contender, self.corpus.name, self.tokenizer_folder.name, self.file_format
        return "-".join(parts)

    @property
    def output(self) -> Path:
        """Where the contender writes."""
        return Path.cwd() / self.output_name


@dataclass(frozen=True)
class Outcome:
    """A measured value. Preparing also gives a digest of the tokens that it made."""

    value: float
    digest: str = ""
    note: str = ""


def tokenizer_folder(scratch: Path, name: str) -> Path:
    """Where a run keeps its copy of a tokenizer."""
    return scratch / f"tokenizer-{quote(name, safe='').replace('%', '_')}"
