"""The folder that an export is written to, in which no file is replaced by another."""

import json
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import xxhash

from ...errors import UserError
from ...storage import Location
from .manifest import MANIFEST, STARTED, Export, ExportManifest


class Destination:
    def __init__(self, folder: Location) -> None:
        self.folder = folder
        self.finished = Export.at(folder)
        if self.finished is None:
            names = names_in(folder)
            others = sorted(name for name in names if not name.startswith((".", STARTED)))
            if others and STARTED not in names:
                raise UserError(
                    f"{folder} already holds other data, such as {others[0]}. Export to a new or "
                    "empty folder."
                )

    def start(self, **plan: object) -> None:
        """Only an export with the same `plan` may go on from what this one leaves."""
        make_folder(self.folder)
        self.put(STARTED, json.dumps(plan).encode())

    def put(self, name: str, content: bytes) -> str:
        """Write a small file, unless it is there already, and give its checksum."""
        try:
            with (self.folder / name).write(overwrite=False) as file:
                file.write(content)
        except FileExistsError:
            if (self.folder / name).read() != content:
                raise self.taken() from None
        return xxhash.xxh3_64_hexdigest(content)

    def stream(self, name: str, chunks: Iterable[bytes]) -> str:
        """The same for a large file. The plan must have settled what it holds."""
        path, digest = self.folder / name, xxhash.xxh3_64()
        chunks = iter(chunks)
        if not path.exists():
            with suppress(FileExistsError), path.write(overwrite=False) as file:
                for chunk in chunks:
                    digest.update(chunk)
                    file.write(chunk)
        for chunk in chunks:
            digest.update(chunk)
        return digest.hexdigest()

    def finish(self, manifest: ExportManifest, card: str) -> None:
        with suppress(FileExistsError), (self.folder / "README.md").write(overwrite=False) as file:
            file.write(card.encode())
        self.put(MANIFEST, manifest.encode())
        if not self.folder.is_remote:
            # What killed runs left. One that still runs will find that its file exists.
            for draft in Path(self.folder.address).glob(f"*.{'[0-9a-f]' * 32}.tmp"):
                with suppress(OSError):
                    draft.unlink()

    def taken(self) -> UserError:
        return UserError(
            f"{self.folder} already holds an export, or the start of one, that is not known to be "
            "of this data, tokenizer and rows. Export to a new folder, or remove that one."
        )


def names_in(folder: Location) -> list[str]:
    try:
        return folder.names()
    except FileNotFoundError:
        return []


def make_folder(folder: Location) -> None:
    if not folder.is_remote:
        os.makedirs(folder.address, exist_ok=True)
