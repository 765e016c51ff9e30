"""The similarity measures. Their public names are imported from `jdsim` itself."""
