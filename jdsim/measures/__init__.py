"""One file for each measure, the deconfounding that they share, and `pairwise`."""
