"""The rows of the table: what each measures, and what it is compared with."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from .contenders import BARE_ENCODER, BARE_GATHER, OURS, OWN_ENCODER
from .corpus import COMPRESSED, first_tenth, write_compressed, write_one_document, write_rows
from .job import ONE_FILE, Corpus, Job

SECTIONS = ("prepare", "load", "cold", "start", "scale", "trainer")
MB_PER_SECOND = "MB/s"
TOKEN_RATE = "M tokens/s"


@dataclass(frozen=True)
class Row:
    """Our figure, beside the best of `against`.

    Args:
        label: What is measured.
        unit: Of the figures. With a rate, more is better.
        ours: The job that gives our figure.
        against: The jobs to compare with, if any.
    """

    label: str
    unit: str
    ours: Job
    against: Sequence[Job] | None = None

    @property
    def is_rate(self) -> bool:
        """Whether more is better."""
        return self.unit in (MB_PER_SECOND, TOKEN_RATE)


@dataclass
class Plan:
    """A method for each section. Corpora are written when a row first needs them.

    Args:
        documents: The text.
        scratch: Where the corpora go.
        tokenizers: Whether fastokens takes each. All are prepared, and the first does the rest.
        peers: What to compare with.
        cores: How many every contender may use.
        formats: Those to prepare from.
    """

    documents: list[str]
    scratch: Path
    tokenizers: dict[str, bool]
    peers: list[str]
    cores: int
    formats: list[str]

    def prepare(self) -> Iterator[Row]:
        """From each format, with each tokenizer, and from one compressed file."""
        for tokenizer, is_fast in self.tokenizers.items():
            plain = replace(self._job("prepare"), tokenizer=tokenizer)
            name = Path(tokenizer).name
            for file_format in self.formats:
                job = replace(plain, file_format=file_format.lower())
                label = f"Preparing from {file_format}, {name}"
                yield Row(label, MB_PER_SECOND, job, self._for_peers(job))
                bare = replace(plain, contender=BARE_ENCODER if is_fast else OWN_ENCODER)
                yield Row(label, MB_PER_SECOND, job, [bare])
        job = self._job("prepare")
        label = "Preparing from JSONL, with a trivial transform"
        yield Row(label, MB_PER_SECOND, replace(job, variant="transform"), [job])
        write_compressed(self.scratch / self.corpus.name)
        for suffix in COMPRESSED:
            many = replace(job, file_format=suffix)
            one = replace(many, variant=ONE_FILE)
            yield Row(f"Preparing from one .{suffix} file", MB_PER_SECOND, one, [many])

    def load(self) -> Iterator[Row]:
        """Peers get their best worker count, and we keep our default."""
        job = self._job("load")
        counts = sorted({0, self.cores // 4, self.cores})
        peers = [replace(peer, num_workers=n) for peer in self._for_peers(job) for n in counts]
        peers += self._local_mosaic(job)
        litdata = [peer for peer in peers if peer.contender == "litdata"]
        arrow = [peer for peer in peers if peer.contender == "datasets_arrow"]
        label = f"Loading shuffled {job.batch_size} × {job.seq_len} batches"
        yield Row(label, TOKEN_RATE, job, litdata)
        yield Row(label, TOKEN_RATE, job, arrow)
        yield Row(label, TOKEN_RATE, job, [peer for peer in peers if peer not in litdata + arrow])
        yield Row(label, TOKEN_RATE, job, [replace(job, contender=BARE_GATHER)])
        for variant in ("isolation", "BestFit", "a mixture", "1,000 shards"):
            ours = replace(job, variant=variant)
            yield Row(f"Loading with {variant}", TOKEN_RATE, ours, litdata)
        yield Row("Loading with a filter", TOKEN_RATE, replace(job, variant="a filter"), [job])
        mixture = replace(job, variant="a mixture")
        yield Row("Loading with a mixture", TOKEN_RATE, mixture, [job])
        yield Row(
            "Loading with a mixture", TOKEN_RATE, mixture, [replace(job, contender=BARE_GATHER)]
        )

    def cold(self) -> Iterator[Row]:
        """One pass, with no workers."""
        job = self._job("cold")
        peers = self._for_peers(job) + self._local_mosaic(job)
        yield Row("Loading from a cold page cache", TOKEN_RATE, job, peers)

    def start(self) -> Iterator[Row]:
        """At two sizes."""
        for corpus in (self.corpus, self._tenfold):
            label = f"Warm start to first batch, {size_of(corpus)}"
            yield Row(label, "s", self._job("start", corpus))

    def scale(self) -> Iterator[Row]:
        """Ten times the corpus, and ten times the largest document."""
        tenth = first_tenth(self.documents)
        small = write_rows(tenth, self.scratch / "tenth", self._files)
        short = write_one_document(tenth, self.scratch / "short")
        long = write_one_document(self.documents, self.scratch / "long")
        huge = write_one_document(self.documents, self.scratch / "huge", copies=10)
        for what, measure, before, after in (
            ("Time, ten times the corpus", "prepare", small, self.corpus),
            ("Time, ten times the corpus", "prepare", self.corpus, self._tenfold),
            ("Time, ten times the document", "prepare", short, long),
            ("Memory, ten times the corpus", "memory", self.corpus, self._tenfold),
            ("Memory, ten times the document", "memory", short, long),
        ):
            unit = "s" if measure == "prepare" else "MB"
            ours, base = self._job(measure, after), self._job(measure, before)
            yield Row(f"{what}: {size_of(after)}", unit, ours, [base])
        label = f"Memory, one plain text file: {size_of(huge)}"
        yield Row(label, "MB", self._job("memory", huge))

    def trainer(self) -> Iterator[Row]:
        """With a tiny model."""
        yield Row("Share of a training step waiting for data", "%", self._job("trainer"))

    @cached_property
    def corpus(self) -> Corpus:
        """The text, once."""
        return write_rows(self.documents, self.scratch / "corpus", self._files)

    @cached_property
    def _tenfold(self) -> Corpus:
        return write_rows(self.documents, self.scratch / "tenfold", self._files, copies=10)

    @property
    def _files(self) -> int:
        return max(2, self.cores)

    def _job(self, measure: str, corpus: Corpus | None = None) -> Job:
        corpus = corpus or self.corpus
        file_format = "txt" if corpus.documents == 1 else "jsonl"
        return Job(measure, OURS, corpus, next(iter(self.tokenizers)), self.cores, file_format)

    def _for_peers(self, job: Job) -> list[Job]:
        return [replace(job, contender=peer) for peer in self.peers]

    def _local_mosaic(self, job: Job) -> list[Job]:
        local = replace(job, contender="mosaic", variant="LocalDataset")
        return [local] if "mosaic" in self.peers else []


def size_of(corpus: Corpus) -> str:
    """For a label."""
    size = f"{corpus.megabytes:,.{int(corpus.megabytes < 10)}f} MB"
    return size + (" (text repeated)" if corpus.repeats_text else "")
