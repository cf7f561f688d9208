"""Measures ckptmgr against the limits of this machine and against its peers: `make bench`."""
