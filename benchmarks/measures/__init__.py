"""A file per measure. Each defines `MEASURE`."""

import pkgutil
from importlib import import_module

from .base import Measure

MEASURES = [module.name for module in pkgutil.iter_modules(__path__) if module.name != "base"]


def load_measure(name: str) -> Measure:
    """The measure that the file `name` defines."""
    measure: Measure = import_module(f"{__name__}.{name}").MEASURE
    return measure
