"""Language-model data and perplexity for PyTorch Lightning."""

import lazy_loader

# The public names are those in __init__.pyi. Each is imported on first use, as torch takes seconds.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
