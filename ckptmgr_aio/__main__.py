"""`python -m ckptmgr_aio`: measure a disk, and find the handle's best settings for it."""

import sys

from ckptmgr_aio.bench.cli import main

if __name__ == "__main__":
    sys.exit(main())
