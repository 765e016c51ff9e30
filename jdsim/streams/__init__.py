"""Exact scores from batches, in memory that does not grow with the rows."""
