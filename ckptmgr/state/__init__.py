"""Objects to a typed tree and tensors, and back. Knows no store."""
