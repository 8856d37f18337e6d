"""Finding a store whose files were copied, moved or touched, before building one."""

from concurrent.futures import Executor
from functools import partial
from pathlib import Path

from ..sources.contents import Contents
from ..sources.files import bytes_behind
from ..storage import locate
from . import builder
from .manifest import MANIFEST, Manifest
from .recipe import Recipe
from .token_store import TokenStore

# Past both of these, hashing the file in which a limit fell costs more than tokenizing again.
_CHEAP_BYTES = 128 * 2**20
_BYTES_PER_TOKEN = 100


def prepare_store(recipe: Recipe, cache: Path, executor: Executor | None = None) -> TokenStore:
    """Open the store for `recipe`, or one of the same content, or else build it."""
    contents, stores = Contents(recipe.description(), cache, executor), cache / "tokens"
    if contents.stamps and not (stores / contents.key / MANIFEST).exists():
        store = _open(recipe, contents, stores)
        if store is not None:
            return store
    store = builder.prepare_store(recipe, cache, executor)
    contents.note(partial(_lengths, recipe, contents, stores / contents.key))
    return store


def cached_store(recipe: Recipe, cache: Path, executor: Executor | None) -> TokenStore | None:
    """The store for `recipe`, or one of the same content, if the cache holds it whole."""
    return _open(recipe, Contents(recipe.description(), cache, executor), cache / "tokens")


def _open(recipe: Recipe, contents: Contents, stores: Path) -> TokenStore | None:
    def whole(key: str) -> Manifest | None:
        manifest = Manifest.read(folder := locate(stores / key))
        return manifest if manifest and manifest.is_intact(folder, stores.parent) else None

    key = contents.key if whole(contents.key) else contents.find(lambda key: bool(whole(key)))
    if key is None or (manifest := whole(key)) is None:
        return None
    store = manifest.open(locate(stores / key))
    store.label = recipe.source.label
    return store


def _lengths(recipe: Recipe, contents: Contents, folder: Path) -> dict[str, int] | None:
    """How much of each file the store rests on. None if that is not worth hashing."""
    if (manifest := Manifest.read(locate(folder))) is None or not manifest.shards:
        return None
    sizes = {stamp.path: stamp.size for stamp in contents.stamps}
    parts, last = recipe.source.parts(recipe.tokenizer.cut_points), manifest.shards[-1]
    # A part of unknown size may stop early, as one that joins the first rows does.
    if not last.cut and all(part.text_bytes for part in parts):
        return sizes
    count = len(manifest.shards) if last.cut else len(parts)
    lengths = bytes_behind(parts[:count], sizes)
    in_last = sum(lengths.values()) - sum(bytes_behind(parts[: count - 1], sizes).values())
    worth = max(_CHEAP_BYTES, _BYTES_PER_TOKEN * last.tokens / recipe.source.share)
    return lengths if in_last <= worth else None
