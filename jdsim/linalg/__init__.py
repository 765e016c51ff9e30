"""The numerical core: pure functions of float arrays that the measures have already checked."""
