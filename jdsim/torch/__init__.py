"""dCKA in a PyTorch training step: layers with their graph, and losses that autograd follows."""

from jdsim.torch.training import capture, dcka_loss, dcka_regularizer

__all__ = ["capture", "dcka_loss", "dcka_regularizer"]
