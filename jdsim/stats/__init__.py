"""Whether to trust a score: nulls, intervals for tables, ceilings, and the paper's protocols."""

import lazy_loader

# The names are listed in __init__.pyi. Each is imported on first use, as some need xarray or SciPy.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
