"""The save path."""
