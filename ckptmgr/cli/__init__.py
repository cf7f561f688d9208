"""The `ckptmgr` command. Each command imports what it needs when it runs, so that it starts fast.

- `app`: the list of commands, error reporting and exit statuses.
- `listing`: ls, latest and verify. `removing`: prune, rm, gc, pin and unpin.
- `moving`: cp, export and import. `training`: follow, score and rollback.
- `show`, `diff`, `cache`, `bench`, `check`: one command each. `compare` does the arithmetic of
  diff, and `own_folder` gives bench and check a folder to work in.
- `options`: the shared arguments. `pick` has --step and --best, and `runs` finds runs for ls.
- `output`: all printing. `tables` formats checkpoints, `describe` formats one value, and
  `wrapping` fits a table to the terminal.
"""

import os
import signal
import sys
from typing import NoReturn

__all__ = ["main"]


def main() -> NoReturn:
    """Run the command line, and exit with its status."""
    # A scheduler ends a job with SIGTERM. Then too, what was half written should be removed.
    if signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
        signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    try:
        from ckptmgr.cli.app import run

        status = run(sys.argv[1:])
    except KeyboardInterrupt:
        status = 128 + signal.SIGINT
    try:
        if sys.stdout is not None:
            sys.stdout.flush()
    except OSError:  # Reported already. Python would complain again, when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    sys.exit(status)
