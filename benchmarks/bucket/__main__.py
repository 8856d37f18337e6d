"""Shuffled rows from an S3 server on loopback, behind a delay. `weed` must be on the PATH."""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from math import inf
from pathlib import Path
from statistics import median
from typing import Any
from urllib.parse import unquote

from tests.support.proxy import Proxy
from tests.support.s3 import BUCKET, seaweedfs, store_at, variables

from ..contenders import NAMES, OURS
from ..fork_server import CHECKOUT, ForkServer
from ..job import BenchmarkError
from ..peers import peer_python
from . import corpus

LOADERS = (OURS, "litdata", "mosaic")
CLIENTS = {"bare_obstore": "obstore", "bare_s3fs": "fsspec (s3fs)"}
CONCURRENCIES = (64, 128, 256)


class _Worker(ForkServer):
    def __init__(self, name: str, python: str, scratch: Path, proxy: Proxy, stack: ExitStack):
        self.scratch, self.proxy = scratch, proxy
        environment = variables(proxy.url) | {
            "PYTHONPATH": os.pathsep.join([str(CHECKOUT), str(scratch / name)]),
            "LITDATA_DISABLE_VERSION_CHECK": "1",
            "S3_ENDPOINT_URL": proxy.url,  # MosaicML streaming's name for it
        }
        super().__init__([python, "-m", f"{__package__}.worker", name], scratch, environment, stack)

    def run(self, measure: str, **arguments: Any) -> dict[str, float]:
        """The measure's figures, and the proxy's counts while it ran."""
        self.proxy.reset()
        figures = self.ask([measure, arguments]) | self.proxy.counts()
        print(self.name, measure, figures, file=sys.stderr)
        return figures

    def load(self, measure: str, **arguments: Any) -> dict[str, float]:
        """From the bucket, with an empty cache. Its path is the same, as a checkpoint may ask."""
        cache = self.scratch / "cache"
        shutil.rmtree(cache, ignore_errors=True)
        cache.mkdir()
        return self.run(measure, url=f"s3://{BUCKET}/{self.name}", cache=str(cache), **arguments)


def _upload(worker: _Worker, endpoint: str) -> None:
    stamp, folder = worker.scratch / f"{worker.name}.uploaded", worker.scratch / "written"
    if stamp.exists():
        return
    shutil.rmtree(folder, ignore_errors=True)
    worker.run("write", folder=str(folder))
    store = store_at(f"s3://{BUCKET}/{worker.name}", endpoint)
    for file in filter(Path.is_file, folder.rglob("*")):
        store.put(file.relative_to(folder).as_posix(), file)
    shutil.rmtree(folder)
    stamp.touch()


def _row_ranges(proxy: Proxy) -> list[tuple[str, int, int]]:
    """What the last run asked for, less the reads of headers and manifests."""
    ranges = []
    for _, target, wanted in proxy.log():
        first, _, last = (wanted or "").removeprefix("bytes=").partition("-")
        if first and last and (int(last) + 1 - int(first)) % corpus.ROW_BYTES == 0:
            ranges.append((unquote(target).removeprefix(f"/{BUCKET}/"), int(first), int(last) + 1))
    return ranges


def _first_batch(worker: _Worker, repeats: int, resume: bool) -> str:
    times = [worker.load("first_batch", resume=resume)["seconds"] for _ in range(repeats)]
    return f"{median(times):.2f} ({min(times):.2f}–{max(times):.2f})"


def _steady_column(steady: dict[str, float]) -> dict[str, str]:
    tokens = steady["rows"] * corpus.SEQ_LEN
    return {
        "Rows/s, from making the loader": f"{steady['rows'] / steady['seconds']:,.0f}",
        "Rows/s, after the first batch": f"{steady['rate']:,.0f}",
        "CPU for a row, µs": f"{steady['cpu'] * 1e6:,.0f}",
        "Bytes fetched for a byte of rows": f"{steady['bytes'] / (2 * tokens):.2f}",
        "Requests for a billion tokens": f"{steady['requests'] / tokens * 1e9:,.0f}",
    }


def _loader_column(worker: _Worker, steady: dict[str, float], options: Any) -> dict[str, str]:
    memory = worker.load("memory", seconds=options.seconds / 3)
    return {
        "First batch, s": _first_batch(worker, options.repeats, resume=False),
        "First batch after a resume, s": _first_batch(worker, options.repeats, resume=True),
        **_steady_column(steady),
        "Extra memory, MB": f"{memory['megabytes']:,.0f}",
    }


def _client_column(worker: _Worker, ranges: list[Any], seconds: float) -> dict[str, str]:
    where = {"bucket": BUCKET, "endpoint": worker.proxy.url}
    runs = {
        count: worker.run("replay", ranges=ranges, seconds=seconds, concurrency=count, **where)
        for count in CONCURRENCIES
    }
    best = max(runs.values(), key=lambda run: run["rate"])
    column = {f"Rows/s, {count} in flight": f"{run['rate']:,.0f}" for count, run in runs.items()}
    return column | {"CPU for a row at the best rate, µs": f"{best['cpu'] * 1e6:,.0f}"}


def _table(columns: dict[str, dict[str, str]]) -> str:
    lines = [["Measure", *columns], ["---"] * (len(columns) + 1)]
    for measure in next(iter(columns.values())):
        lines.append([measure, *(column[measure] for column in columns.values())])
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def _prepare(scratch: Path, gigabytes: float, clients: list[str]) -> None:
    (scratch / "server").mkdir(parents=True, exist_ok=True)
    if not (scratch / corpus.FILE).exists():
        corpus.write(scratch / "partial.npy", gigabytes)
        (scratch / "partial.npy").rename(scratch / corpus.FILE)
    # Apart from the peers' venv, since it pins botocore and fsspec.
    if "bare_s3fs" in clients and not (target := scratch / "bare_s3fs").exists():
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--target", str(target), "s3fs"]
        subprocess.run(pip, stdout=sys.stderr, check=True)


def _run(options: Any, stack: ExitStack) -> None:
    scratch = Path(options.scratch or stack.enter_context(tempfile.TemporaryDirectory())).resolve()
    _prepare(scratch, options.gigabytes, options.clients)
    peers = options.peer_python or peer_python(scratch / "peers")
    endpoint = stack.enter_context(seaweedfs(scratch / "server"))
    proxy = stack.enter_context(Proxy(endpoint, delay=options.delay))
    workers = {
        name: _Worker(name, peers if name in LOADERS[1:] else sys.executable, scratch, proxy, stack)
        for name in (*options.loaders, *options.clients)
    }
    versions = {key: value for each in workers.values() for key, value in each.answer().items()}
    for name in options.loaders:
        _upload(workers[name], endpoint)
    os.sync()
    loaders, others, clients = {}, {}, {}
    for name in options.loaders:
        steady = workers[name].load("steady", seconds=inf)
        if name == OURS:
            where = {"url": f"s3://{BUCKET}/{name}", "cache": str(scratch / "cache")}
            others["The next run, with its copy"] = workers[name].run(
                "steady", seconds=inf, **where
            )
            others["With no copy"] = workers[name].load("ranges_only", seconds=options.seconds)
            ranges = _row_ranges(proxy)
            for client in options.clients:
                clients[CLIENTS[client]] = _client_column(
                    workers[client], ranges, options.seconds / 4
                )
        loaders[NAMES[name]] = _loader_column(workers[name], steady, options)
    ours = {title: _steady_column(figures) for title, figures in others.items()}
    print(*(_table(columns) for columns in (loaders, ours, clients) if columns), sep="\n")
    print(
        f"{(scratch / corpus.FILE).stat().st_size / 1e9:.2f} GB of tokens, "
        f"{options.delay * 1000:g} ms a request, {len(os.sched_getaffinity(0))} cores. "
        f"Versions: {', '.join(f'{name} {versions[name]}' for name in sorted(versions))}."
    )


def main() -> None:
    """Print the tables, in Markdown."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.bucket", description=__doc__)
    add = parser.add_argument
    add("--gigabytes", type=float, default=2, help="of tokens, unless --scratch has some")
    add("--delay", type=float, default=0.03, help="seconds added to each request")
    add("--seconds", type=float, default=10, help="of our reading with no local copy")
    add("--repeats", type=int, default=3, help="of each first batch")
    add("--loaders", nargs="+", choices=LOADERS, default=LOADERS)
    add("--clients", nargs="*", choices=CLIENTS, default=CLIENTS)
    add("--scratch", help="a folder that keeps the tokens, the bucket and the peers for next time")
    add("--peer-python", help="an interpreter that has the peers")
    options = parser.parse_args()
    if not shutil.which("weed"):
        parser.error("`weed` is not on the PATH. Install conda-forge's seaweedfs.")
    try:
        with ExitStack() as stack:
            _run(options, stack)
    except BenchmarkError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
