"""A streaming dataloader for PyTorch, on standard tar shards, with exact elastic resume."""

import lazy_loader

# The names are in __init__.pyi. Importing them late keeps torch out of writers and the CLI.
__getattr__, __dir__, _names = lazy_loader.attach_stub(__name__, __file__)
__all__ = [name for name in _names if name not in ("bf16", "errors", "__version__")]
