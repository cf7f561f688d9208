"""Adapters for training frameworks: the modules `lightning` and `transformers`. Provisional."""
