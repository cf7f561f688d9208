"""Every use of another library's private names, in one module for each library.

Each has a test in `tests/compat` that names what moved. Where a name is gone in a later version,
the function falls back or raises a clear error. Import these modules only from code that needs the
library anyway.
"""
