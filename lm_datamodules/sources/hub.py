"""A dataset repository on the Hugging Face Hub, or a local copy of one, as a source.

The Hub is asked once for all the ranks of a job, and again after a rate limit.
"""

import json
import os
import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, fields
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from ..cache import digest_of, lock_for, make_cache_folder, read_json, write_json
from ..errors import MissingFileError, UserError, first_line
from ..reporting import log, printable
from ..storage import Location, locate
from .base import Block, CutPoints, Part, Records, Source
from .files import estimate_text_bytes
from .formats import format_of, format_suffix, read_file
from .objects import Columns, streamed
from .paths import Names, find_files
from .text_file import TextFile, TextOptions

T = TypeVar("T")

# In seconds. The Hub counts requests in windows of five minutes, so this outlasts two.
PATIENCE = 660.0
# The ranks of a job start within about a minute of each other.
_JOB_START = time.time() - 60
# A process group's store refuses a value of over 8 MiB.
_VALUE_BYTES = 2**22


def patiently(ask: Callable[[], T], patience: float = PATIENCE) -> T:
    """Call `ask`, and while the Hub answers 429, again for up to `patience` seconds of waiting."""
    backoff = 0.5
    while True:
        try:
            return ask()
        except Exception as error:
            if (told := _told_to_wait(error)) is None or (wait := max(told, backoff)) > patience:
                raise
        log.warning("The Hub's rate limit is reached. Trying again in %g s.", wait)
        time.sleep(wait)
        patience, backoff = patience - wait, min(2 * backoff, 60)


def _told_to_wait(error: BaseException | None) -> float | None:
    """The seconds that a 429 behind `error` asks for, or None if there was no 429."""
    from huggingface_hub.utils._http import parse_ratelimit_headers

    while error is not None:
        response: Any = getattr(error, "response", None)
        if getattr(response, "status_code", None) == 429:
            if (limit := parse_ratelimit_headers(response.headers)) and not limit.remaining:
                return limit.reset_in_seconds + 1
            after = response.headers.get("Retry-After", "")
            return int(after) if after.isdecimal() else 0
        error = error.__cause__ or error.__context__
    return None


def has_other_ranks() -> bool:
    sizes = (os.environ.get(name, "") for name in ("WORLD_SIZE", "SLURM_NTASKS"))
    return _group_store() is not None or any(size.isdecimal() and int(size) > 1 for size in sizes)


def once_per_job(question: object, ask: Callable[[], Any], cache: Path) -> Any:
    """The JSON that `ask` gives on whichever rank needs it first. No other rank has to call."""
    key = digest_of(["answer", question])
    if (store := _group_store()) is not None:
        return _through_group(store, f"lm-datamodules/{key}", ask)
    if has_other_ranks():
        return _through_cache(cache / "listings" / f"{key}.json", ask)
    return ask()


def _group_store() -> Any:
    # Without torch there is no group, and importing it takes seconds.
    dist = sys.modules.get("torch.distributed")
    if dist is None or not dist.is_available() or not dist.is_initialized():
        return None
    return dist.distributed_c10d._get_default_store() if dist.get_world_size() > 1 else None


def _through_group(store: Any, key: str, ask: Callable[[], Any]) -> Any:
    def publish(outcome: object) -> None:
        content = json.dumps(outcome).encode()
        starts = range(0, len(content), _VALUE_BYTES)
        for number, start in enumerate(starts):
            store.set(f"{key}/{number}", content[start : start + _VALUE_BYTES])
        store.set(f"{key}/count", str(len(starts)))

    if store.add(key, 1) == 1:
        try:
            answer = ask()
        except BaseException as error:
            publish({"error": str(error) if isinstance(error, UserError) else first_line(error)})
            raise
        publish({"answer": answer})
    # Polled, since a rate limit can outlast the store's own timeout.
    while not store.check([f"{key}/count"]):
        time.sleep(0.1)
    count = int(store.get(f"{key}/count"))
    outcome = json.loads(b"".join(store.get(f"{key}/{number}") for number in range(count)))
    if "error" in outcome:
        raise UserError(outcome["error"])
    return outcome["answer"]


def _through_cache(path: Path, ask: Callable[[], Any]) -> Any:
    """For ranks with no process group yet. With a read-only cache, each has to ask."""
    with ExitStack() as held:
        with suppress(OSError):
            make_cache_folder(path.parent)
            held.enter_context(lock_for(path))
        if (known := read_json(path)) is None or known["time"] < _JOB_START:
            known = {"format": 1, "answer": ask(), "time": time.time()}
            with suppress(OSError):
                write_json(path, known)
    return known["answer"]


_SUFFIXES = {
    "Arrow": (".arrow",),
    "Csv": (".csv", ".tsv"),
    "Json": (".json", ".jsonl", ".ndjson"),
    "Parquet": (".parquet", ".pq"),
    "Text": (".txt",),
}
# These choose the files. Every other setting may change what a row is.
_ABOUT_FILES = ("name", "version", "description", "data_dir", "data_files")


def is_plain_files(builder: Any) -> bool:
    config = builder.config
    kind = type(config).__name__.removesuffix("Config")
    suffixes = {format_suffix(url) for urls in config.data_files.values() for url in urls}
    if not suffixes <= set(_SUFFIXES.get(kind, ())):
        return False
    usual = type(config)(**{"sep": "\t"} if suffixes == {".tsv"} else {})
    return all(
        getattr(config, field.name) == getattr(usual, field.name)
        for field in fields(config)
        if field.name not in _ABOUT_FILES
    )


_LISTING_FORMAT = 1
_COMMITS_REMEMBERED = 100
# In seconds: how long to wait out a rate limit when there is an earlier answer to go on with.
_BRIEF_PATIENCE = 2.0


class RepoFile(NamedTuple):
    name: str
    size: int
    content_id: str


@dataclass
class Repository:
    """Lists files once per commit, and keeps the lists so that a warm start works offline."""

    repo: str
    cache: Path
    revision: str | None = None
    # The argument that named it, for errors.
    argument: str = "repo"

    def __post_init__(self) -> None:
        # Once anything has been listed, all else must come from the same commit.
        self._is_settled = False

    def source(
        self, split: str, config: str | None = None, text_column: str = "text"
    ) -> "HubSource":
        splits = self.splits(config)
        if split not in splits:
            raise UserError(
                f'{self.repo} has no "{split}" split (found: {", ".join(splits)}). Check repo= '
                "and revision=."
            )
        label = " ".join(filter(None, (self.repo, config, split)))
        # On the Hub, a row of a text file is a line.
        return HubSource(self, splits[split], TextOptions(text_column, separator="\n"), label)

    def splits(self, config: str | None = None) -> dict[str, list[RepoFile]]:
        """The files of each split, as `datasets` assigns them."""
        return self._listing(f"config {config}", partial(self._resolve_splits, config))

    def is_plain_files(self, config: str | None = None) -> bool:
        """Whether our readers give the rows that `datasets` would, from the files alone."""
        return bool(
            self._known(f"settings of {config}", partial(self._settings, config))["is_plain"]
        )

    def stream(self, split: str, config: str | None, column: str, label: str) -> Columns:
        """The rows as `datasets` reads them, for a split that is not plain files."""

        def rows(column: str | None) -> Iterator[object]:
            with self._explained():
                dataset = patiently(partial(self._builder, config)).as_streaming_dataset(split)
                yield from streamed(dataset, label, column)

        return Columns(rows, column)

    def files(self) -> list[RepoFile]:
        """Every file, for a repository whose splits are in its file names alone."""
        return self._listing("all", lambda: {"all": self._list_all()})["all"]

    def file(self, name: str) -> RepoFile:
        """One file, with no listing of the rest."""
        return self._listing(f"file {name}", lambda: {name: [name]})[name][0]

    def fetch(self, name: str) -> Location:
        if self._folder:
            return locate(self._folder / name)
        from huggingface_hub import hf_hub_download

        download = partial(hf_hub_download, repo_type="dataset", revision=self.commit)
        return locate(self._ask(lambda: download(self.repo, name)))

    @cached_property
    def commit(self) -> str:
        """What `revision` points to now or, if the Hub does not answer, pointed to last."""
        if self._folder:
            files = (locate(self._folder / name) for name in self._list_all())
            return digest_of([file.identity() for file in files])
        if re.fullmatch("[0-9a-f]{40}", self.revision or ""):
            return str(self.revision)
        seen = self._commits_seen()
        question = [self.repo, "revision", self.revision]
        commit = str(once_per_job(question, partial(self._latest_commit, seen), self.cache))
        if seen[:1] != [commit]:
            earlier = [other for other in seen if other != commit][:_COMMITS_REMEMBERED]
            _keep(self._record("revision", self.revision), {"commit": commit, "earlier": earlier})
        return commit

    @property
    def is_local(self) -> bool:
        return self._folder is not None

    @cached_property
    def _folder(self) -> Path | None:
        path = Path(self.repo).expanduser().absolute()
        if path.is_dir():
            # Links are otherwise left in, since the path is part of the tokens' key.
            return path.resolve() if ".." in path.parts else path
        if self.repo.startswith((".", "/", "~")):
            raise MissingFileError(
                f"{self.argument}={self.repo!r}: no such folder. Pass a Hub name, or a folder "
                "that holds a copy of the repository."
            )
        return None

    def _record(self, *key: object) -> Path:
        return self.cache / "listings" / f"{digest_of([self.repo, *key])}.json"

    def _commits_seen(self) -> list[str]:
        """What `revision` has pointed to, the latest first."""
        known = None if self._folder else read_json(self._record("revision", self.revision))
        return [known["commit"], *known.get("earlier", [])] if known else []

    def _latest_commit(self, seen: list[str]) -> str:
        from huggingface_hub import HfApi, is_offline_mode

        ask = partial(HfApi().dataset_info, revision=self.revision, expand=["sha"], timeout=10)
        try:
            return str(self._ask(lambda: ask(self.repo), _BRIEF_PATIENCE if seen else PATIENCE).sha)
        except UserError as error:
            if not seen:
                raise
            if not is_offline_mode():
                self._tell_of_older(seen[0], error)
            return seen[0]

    def _known(self, what: str, find: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        """A fact about this commit or, if it cannot be had, the last commit that it is known of."""
        known: dict[str, Any] | None = read_json(self._record(self.commit, what))
        if known is None:
            seen = [] if self._is_settled else self._commits_seen()
            older = next(
                ((c, kept) for c in seen if (kept := read_json(self._record(c, what)))), None
            )
            ask = partial(self._ask, find, _BRIEF_PATIENCE if older else PATIENCE)
            question = [self.repo, self.commit, what]
            try:
                known = ask() if self._folder else once_per_job(question, ask, self.cache)
                _keep(self._record(self.commit, what), known)
            except UserError as error:
                if older is None:
                    raise
                self.commit, known = older
                self._tell_of_older(self.commit, error)
        self._is_settled = True
        return known

    def _tell_of_older(self, commit: str, error: UserError) -> None:
        reason = printable(first_line(error.__cause__ or error))
        log.info("Using %s at commit %s, the last that was listed (%s).", self.repo, commit, reason)

    def _listing(
        self, what: str, list_names: Callable[[], dict[str, list[str]]]
    ) -> dict[str, list[RepoFile]]:
        def find() -> dict[str, Any]:
            return {"files": {key: self._describe(names) for key, names in list_names().items()}}

        groups = self._known(what, find)["files"]
        return {key: [RepoFile(*file) for file in files] for key, files in groups.items()}

    def _settings(self, config: str | None) -> dict[str, Any]:
        return {"is_plain": is_plain_files(self._builder(config))}

    def _list_all(self) -> list[str]:
        if self._folder:
            files = find_files(self._folder, "repo", lambda path: True)
            return [Path(path.address).relative_to(self._folder).as_posix() for path in files]
        from huggingface_hub import HfApi

        return HfApi().list_repo_files(self.repo, repo_type="dataset", revision=self.commit)

    def _builder(self, config: str | None) -> Any:
        import datasets

        path = os.fspath(self._folder.resolve()) if self._folder else self.repo
        revision = None if self._folder else self.commit
        try:
            return datasets.load_dataset_builder(path, config, revision=revision)
        except ValueError as error:
            known = datasets.get_dataset_config_names(path, revision=revision)
            if config in known or (config is None and len(known) == 1):
                raise
            raise UserError(
                f"name={config!r} is not a configuration of {self.repo} (found: {known!s:.500}). "
                "Pass one of those with HuggingFaceDM, or a repository that has it."
            ) from error

    def _resolve_splits(self, config: str | None) -> dict[str, list[str]]:
        builder = self._builder(config)
        # Kept with the listing, so that no commit is left with one and not the other.
        settings = {"is_plain": is_plain_files(builder)}
        _keep(self._record(self.commit, f"settings of {config}"), settings)
        root = self._folder.resolve().as_posix() if self._folder else f"@{self.commit}"
        return {
            str(split): [url.partition(f"{root}/")[2] for url in urls]
            for split, urls in builder.config.data_files.items()
        }

    def _describe(self, names: list[str]) -> list[RepoFile]:
        if folder := self._folder:
            return [
                RepoFile(name, path.stat().st_size, digest_of(locate(path).identity()))
                for name in names
                for path in [folder / name]
            ]
        from huggingface_hub import HfApi

        found: dict[str, Any] = {}
        for start in range(0, len(names), 200):
            infos = HfApi().get_paths_info(
                self.repo, names[start : start + 200], repo_type="dataset", revision=self.commit
            )
            found |= {info.path: info for info in infos}
        return [RepoFile(name, found[name].size, found[name].blob_id) for name in names]

    def _ask(self, request: Callable[[], T], patience: float = PATIENCE) -> T:
        with self._explained():
            return patiently(request, patience)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except UserError:
            raise
        except Exception as error:  # the HTTP client's errors share no other base
            before = [f' Its commit before was revision="{c}".' for c in self._commits_seen()[1:2]]
            raise UserError(
                f"Could not get the dataset {self.repo} ({first_line(error)}). Check the network, "
                "and log in with `hf auth login` if it is gated. If it has moved, pass "
                f"{self.argument}= or revision=. To read a local copy, pass "
                f'{self.argument}="/path/to/folder".{"".join(before)}'
            ) from error


def _keep(path: Path, record: dict[str, Any]) -> None:
    # A read-only cache only means asking the Hub again next time.
    with suppress(OSError):
        make_cache_folder(path.parent)
        write_json(path, {"format": _LISTING_FORMAT, **record})


@dataclass
class HubSource(Source):
    repository: Repository
    files: list[RepoFile]
    options: TextOptions
    label: str

    def identity(self) -> object:
        return {"files": self.files, **self.options.key}

    def parts(self, cut_points: CutPoints = None) -> list[Part]:
        return [
            _HubPart(self.repository, file, self.options, str(number))
            for number, file in enumerate(self.files)
        ]

    def names(self) -> Names:
        repo = str(self.repository._folder or self.repository.repo)
        return Names([f"{repo}/{file.name}" for file in self.files], [repo])


@dataclass
class _HubPart(Part):
    """One file, downloaded by whoever reads it."""

    repository: Repository
    file: RepoFile
    options: TextOptions
    origin: str
    reads_only_files = True

    def __post_init__(self) -> None:
        self.text_bytes = estimate_text_bytes(self.file.name, self.file.size)
        self.download_bytes = 0 if self.repository.is_local else self.file.size

    def read(self) -> Iterator[Block]:
        yield from read_file(
            TextFile(self.repository.fetch(self.file.name), self.options, origin=self.origin)
        )

    def records(self) -> Records:
        file = TextFile(self.repository.fetch(self.file.name), self.options, origin=self.origin)
        return format_of(file).records(file, 0, None)
