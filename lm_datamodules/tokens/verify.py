"""Reading every byte of a cache entry or an export, to compare it with its manifest."""

from collections.abc import Iterator
from functools import partial

from ..errors import UserError
from ..storage import Location
from .checks import Check, hash_of
from .export.manifest import STARTED, Export
from .manifest import Manifest


def checks_of(folder: Location) -> Iterator[Check]:
    """One for each file that the manifest in `folder` lists."""
    if export := Export.at(folder):
        for name, store in export.manifest.stores.items():
            yield from store.checks(export.folder_of(name))
        for name, digest in export.manifest.files.items():
            yield Check(folder / name, partial(_file_matches, folder / name, digest))
        for name in export.manifest.sources:
            yield from checks_of(folder / name)
    elif manifest := Manifest.read(folder):
        yield from manifest.checks(folder)
    elif (folder / STARTED).exists():
        raise UserError(f"The export {folder} is unfinished. Run the export again to finish it.")
    else:
        raise UserError(
            f"{folder} has no manifest that can be read. Pass the folder of an export, or the key "
            "of a finished cache entry."
        )


def _file_matches(file: Location, expected: str) -> bool:
    return hash_of(file, file.size()) == expected
