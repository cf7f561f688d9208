"""Agreement between ranks, over torch.distributed."""
