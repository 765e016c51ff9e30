"""How alike are two neural networks, beyond what their inputs explain? Deconfounded CKA and RSA."""

import lazy_loader

# The names are listed in __init__.pyi. Each is imported on first use, as some need Flax,
# matplotlib, xarray or PyTorch.
__getattr__, __dir__, _names = lazy_loader.attach_stub(__name__, __file__)
__all__ = sorted({*_names} - {"__version__", "datasets", "io", "models", "plot", "torch"})
