"""Labelled sweeps and streams. Their public names are imported from `jdsim` itself."""
