"""Language-model data and perplexity for PyTorch Lightning."""

import lazy_loader

from . import short_names

# The public names are those in __init__.pyi. Each is imported on first use, as torch takes seconds.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

short_names.when_lightning_cli_is_imported(lambda: [*map(__getattr__, __all__)])
