"""What a sweep keeps for later ones, in a folder or a bucket. See docs/store.md."""
