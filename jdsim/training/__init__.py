"""Similarity as a training loss."""
