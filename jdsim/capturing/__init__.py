"""Read the layers of Flax and PyTorch models, and of random copies of them."""
