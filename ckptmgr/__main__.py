"""`python -m ckptmgr`."""

from ckptmgr.cli import main

if __name__ == "__main__":
    main()
