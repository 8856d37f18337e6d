"""As much of the Hub's dataset API as the libraries need. It has no models, and asks no one."""

import hashlib
import json
from http.server import BaseHTTPRequestHandler
from urllib.parse import parse_qs, unquote, urlsplit


class Snapshot:
    """The repository in a folder. Ids come from content, so an edit makes a new commit."""

    def __init__(self, folder):
        paths = sorted(path for path in folder.rglob("*") if path.is_file())
        self.contents = {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
        self.entries = {}
        for name, content in self.contents.items():
            kind, size = "file", len(content)
            while name:
                oid = hashlib.sha1(content).hexdigest()
                self.entries[name] = {"type": kind, "path": name, "size": size, "oid": oid}
                name, kind, size = name.rpartition("/")[0], "directory", 0
        self.commit = hashlib.sha1(repr(self.entries).encode()).hexdigest()

    def below(self, folder, is_recursive):
        prefix = folder and f"{folder}/"
        return [
            entry
            for name, entry in self.entries.items()
            if name.startswith(prefix) and (is_recursive or "/" not in name[len(prefix) :])
        ]


class DatasetApi(BaseHTTPRequestHandler):
    """Serves the folders `root/owner/name`, and notes each download in the file `log`."""

    root = log = None

    def do_GET(self):
        url = urlsplit(self.path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        match unquote(url.path).removeprefix("/api").strip("/").split("/"):
            case ["datasets", owner, name, *route] if (self.root / owner / name).is_dir():
                self.answer(f"{owner}/{name}", route, parse_qs(url.query), body)
            case _:
                self.reply(404, b"", {"X-Error-Code": "RepoNotFound"})

    do_HEAD = do_POST = do_GET

    def answer(self, repo, route, query, body):
        snapshot = Snapshot(self.root / repo)
        name, found = "/".join(route[2:]), None
        headers = {"X-Repo-Commit": snapshot.commit}
        match route[:1]:
            case [] | ["revision"]:
                files = [{"rfilename": file} for file in snapshot.contents]
                found = {"id": repo, "sha": snapshot.commit, "siblings": files}
            case ["tree"]:
                found = snapshot.below(name, query.get("recursive") in (["True"], ["true"])) or None
            case ["paths-info"]:
                is_json = "json" in self.headers.get("Content-Type", "")
                asked = (json.loads if is_json else parse_qs)(body)["paths"]
                found = [entry for path, entry in snapshot.entries.items() if path in asked]
            case ["resolve"] if name in snapshot.contents:
                headers["ETag"] = json.dumps(snapshot.entries[name]["oid"])
                return self.download(f"{repo}/{name}", snapshot.contents[name], headers)
        if found is None:
            return self.reply(404, b"", headers | {"X-Error-Code": "EntryNotFound"})
        return self.reply(200, json.dumps(found).encode(), {"Content-Type": "application/json"})

    def download(self, name, content, headers):
        if self.command == "GET":
            with open(self.log, "a") as log:
                log.write(f"{name}\n")
        if "Range" not in self.headers:
            return self.reply(200, content, headers)
        first, last = self.headers["Range"].removeprefix("bytes=").split("-")
        part = content[int(first) : int(last) + 1 if last else None]
        span = f"bytes {first}-{int(first) + len(part) - 1}/{len(content)}"
        return self.reply(206, part, headers | {"Content-Range": span})

    def reply(self, status, content, headers):
        self.send_response_only(status)
        self.send_header("Content-Length", len(content))
        for header in headers.items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else content)
