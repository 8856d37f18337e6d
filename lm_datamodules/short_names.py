"""Lets any `LightningCLI` take our classes by their short names, as in `--data WikiTextDM`.

It finds a short name only among the classes that are imported, and this package imports lazily.
So a script that imports this package first, and uses none of its names, needs this one finder.
"""

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType

_CLI = "lightning.pytorch.cli"


def when_lightning_cli_is_imported(action: Callable[[], object]) -> None:
    """Call `action` right after that import, or now if it has already happened."""

    class Loader(SourceFileLoader):
        def exec_module(self, module: ModuleType) -> None:
            sys.meta_path.remove(finder)
            super().exec_module(module)
            action()

    class Finder:
        def find_spec(
            self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
        ) -> ModuleSpec | None:
            spec = PathFinder.find_spec(name, path) if name == _CLI else None
            if spec and isinstance(spec.loader, SourceFileLoader):
                spec.loader = Loader(name, spec.loader.path)
            return spec

    if _CLI in sys.modules:
        action()
    else:
        sys.meta_path.insert(0, finder := Finder())
