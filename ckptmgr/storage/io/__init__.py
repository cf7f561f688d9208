"""Verified transfers of files into stores and out of them."""
