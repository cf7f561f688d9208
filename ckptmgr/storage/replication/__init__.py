"""A run on its primary and its mirrors."""
