"""A bad network on loopback, in front of an HTTP server or of a folder of files.

    with Proxy(folder, delay=0.03, drop=0.02, cut=0.02, seed=1) as proxy:
        read(f"{proxy.url}/train.bin")  # the folder, over http://, with ranges and ETags
        proxy.counts()   # a Counter: requests, bytes (of reply bodies), GET, HEAD, drop, cut...
        proxy.log()      # a (method, target, Range header or None) for each request
        proxy.reset()    # forgets both
        proxy.set(ignore_range=1)   # from now on, in place of the faults before

In front of S3, use `s3.behind_proxy(...)`. See `Faults` for the arguments. The proxy is a process
of its own, so that it shares no interpreter lock with the client and the client may fork.
"""

import asyncio
import contextlib
import json
import random
import re
import subprocess
import sys
from collections import Counter
from dataclasses import asdict, dataclass
from email.utils import formatdate
from pathlib import Path
from urllib.parse import unquote, urlsplit

KINDS = ("drop", "throttle", "cut", "ignore_range", "stall")
BLOCK = 1 << 20


@dataclass
class Faults:
    """Each of `KINDS` is a share of the requests. A request meets one of them at most."""

    delay: float = 0  # seconds added to every request
    drop: float = 0  # the connection is closed with no reply
    throttle: float = 0  # the reply is 503 or 429
    cut: float = 0  # the connection is closed halfway through the body
    ignore_range: float = 0  # the reply is 200, with the whole object
    stall: float = 0  # the reply comes after `stall_seconds`
    stall_seconds: float = 3600
    status: int = 0  # what `throttle` answers, if not those two in turn
    retry_after: str = ""  # that header, for `throttle`
    is_down: bool = False  # connections are closed, and new ones refused
    bare: bool = False  # a folder's files have no ETag and no date
    missing: int = 404  # the status for a file that the folder lacks
    match: str = ""  # only requests whose "METHOD /target" holds this pattern meet a fault
    times: int | None = None  # no more faults than this
    seed: int = 0


class Proxy:
    def __init__(self, upstream, **faults):
        # -I, or the modules beside this one would be importable at the top level.
        command = [sys.executable, "-I", __file__, str(upstream)]
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )
        self.url = f"http://127.0.0.1:{int(self._process.stdout.readline())}"
        self.set(**faults)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self._process.kill()
        self._process.communicate()

    def set(self, **faults):
        self._ask("set", **asdict(Faults(**faults)))

    def reset(self):
        self._ask("reset")

    def counts(self):
        return Counter(self._ask("counts"))

    def log(self):
        return [tuple(request) for request in self._ask("log")]

    def _ask(self, method, **arguments):
        print(json.dumps([method, arguments]), file=self._process.stdin, flush=True)
        return json.loads(self._process.stdout.readline())


class Server:
    def __init__(self, upstream):
        self.address = urlsplit(upstream) if upstream.startswith("http://") else None
        self.folder = Path(upstream).resolve()
        self.writers = set()
        self.set()
        self.reset()

    def set(self, **faults):
        self.faults = Faults(**faults)
        self.random, self.injected = random.Random(self.faults.seed), 0

    def reset(self):
        self.counter, self.requests = Counter(), []

    def counts(self):
        return self.counter

    def log(self):
        return self.requests

    async def run(self):
        server = await asyncio.start_server(self.connection, "127.0.0.1", 0, backlog=4096)
        print(port := server.sockets[0].getsockname()[1], flush=True)
        commands = asyncio.StreamReader()
        protocol = asyncio.StreamReaderProtocol(commands)
        await asyncio.get_running_loop().connect_read_pipe(lambda: protocol, sys.stdin)
        async for line in commands:
            method, arguments = json.loads(line)
            answer = getattr(self, method)(**arguments)
            if self.faults.is_down:
                server.close()
                for writer in self.writers:
                    writer.transport.abort()
            elif not server.is_serving():
                server = await asyncio.start_server(
                    self.connection, "127.0.0.1", port, backlog=4096
                )
            print(json.dumps(answer), flush=True)

    async def connection(self, reader, writer):
        with contextlib.ExitStack() as stack, contextlib.suppress(OSError, EOFError):
            stack.callback(writer.close)
            self.writers.add(writer)
            stack.callback(self.writers.remove, writer)
            upstream = None
            if self.address:
                host, port = self.address.hostname, self.address.port
                upstream = await asyncio.open_connection(host, port, limit=BLOCK)
                stack.callback(upstream[1].close)
            while await self.exchange(reader, writer, upstream):
                pass

    async def exchange(self, reader, writer, upstream):
        """Answers one request, and says whether the connection stays open."""
        head = await reader.readuntil(b"\r\n\r\n")
        method, target, _ = head.decode("latin-1").split(" ", 2)
        if _header(head, "expect"):
            writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        body = b"".join([block async for block in _body(head, reader)])
        fault, counter = self.draw(f"{method} {target}"), self.counter
        counter.update(filter(None, ["requests", method, fault]))
        self.requests.append((method, target, _header(head, "range")))
        await asyncio.sleep(self.faults.delay + (fault == "stall") * self.faults.stall_seconds)
        if fault == "drop":
            return False
        if fault == "throttle":
            status, wait = (
                self.faults.status or (503, 429)[counter[fault] % 2],
                self.faults.retry_after,
            )
            writer.write(_reply(f"{status} No", headers=[f"Retry-After: {wait}"] * bool(wait)))
            return True
        if fault == "ignore_range":
            # A signature may cover the header, so the request goes unsigned.
            head = re.sub(rb"(?i)\r\n(range|authorization):[^\r]*", b"", head)
        if upstream:
            upstream[1].write(head + body)
            while (reply := await upstream[0].readuntil(b"\r\n\r\n")).startswith(b"HTTP/1.1 100"):
                pass
            source = upstream[0]
        else:
            reply, content = self.file(method, target, head)
            source = asyncio.StreamReader()
            source.feed_data(content)
        unsent = reply
        left = int(_header(reply, "content-length") or 2) // 2 if fault == "cut" else sys.maxsize
        if method != "HEAD":
            async for block in _body(reply, source):
                writer.write(unsent + block[:left])
                counter["bytes"] += min(len(block), left)
                unsent, left = b"", left - len(block)
                if left <= 0:
                    return False
                await writer.drain()
        writer.write(unsent)
        return "close" not in (_header(head, "connection"), _header(reply, "connection"))

    def draw(self, request):
        if self.injected == self.faults.times or not re.search(self.faults.match, request):
            return None
        point = self.random.random()
        for kind in KINDS:
            point -= getattr(self.faults, kind)
            if point < 0:
                self.injected += 1
                return kind
        return None

    def file(self, method, target, head):
        path = (self.folder / unquote(urlsplit(target).path).lstrip("/")).resolve()
        if method not in ("GET", "HEAD"):
            return _reply("405 Method Not Allowed"), b""
        if not (path.is_file() and path.is_relative_to(self.folder)):
            return _reply(f"{self.faults.missing} Not Found"), b""
        stat = path.stat()
        size, tag = stat.st_size, f'"{stat.st_mtime_ns:x}-{stat.st_size:x}"'
        if _header(head, "if-match") not in (None, "*", tag):
            return _reply("412 Precondition Failed"), b""
        status, start, stop = "200 OK", 0, size
        headers = [f"ETag: {tag}", f"Last-Modified: {formatdate(stat.st_mtime, usegmt=True)}"]
        headers *= not self.faults.bare
        if wanted := _header(head, "range"):
            first, last = wanted.removeprefix("bytes=").split("-")
            start = int(first) if first else max(size - int(last), 0)
            stop = min(int(last) + 1, size) if first and last else size
            if start >= stop:
                return _reply("416 Range Not Satisfiable"), b""
            status = "206 Partial Content"
            headers.append(f"Content-Range: bytes {start}-{stop - 1}/{size}")
        with path.open("rb") as file:
            file.seek(start)
            content = file.read(stop - start) if method == "GET" else b""
        return _reply(status, stop - start, headers), content


def _reply(status, length=0, headers=()):
    lines = [f"HTTP/1.1 {status}", f"Content-Length: {length}", *headers, "", ""]
    return "\r\n".join(lines).encode()


def _header(head, name):
    start = head.lower().find(f"\r\n{name}:".encode())
    if start < 0:
        return None
    return head[start + len(name) + 3 : head.index(b"\r\n", start + 2)].strip().decode("latin-1")


async def _body(head, reader):
    """The bytes of a message's body as they were sent, with the framing of chunks."""
    if _header(head, "transfer-encoding") == "chunked":
        while size := int((line := await reader.readuntil(b"\r\n")).split(b";")[0], 16):
            yield line + await reader.readexactly(size + 2)
        while not line.endswith(b"\r\n\r\n"):
            line += await reader.readuntil(b"\r\n")
        yield line
        return
    for left in range(int(_header(head, "content-length") or 0), 0, -BLOCK):
        yield await reader.readexactly(min(left, BLOCK))


if __name__ == "__main__":
    asyncio.run(Server(sys.argv[1]).run())
