"""Adapters for training frameworks. Provisional."""
