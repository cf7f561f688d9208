"""A checkpoint manager for PyTorch training."""
