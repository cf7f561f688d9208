"""Runs the soak tests: `python -m tests.soak --steps 5000 --kills 1000 --node-kills 300`."""

import argparse
import os
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from tests.soak.kills import soak
from tests.soak.steps import walk
from tests.support import servers
from tests.support.stores import Store


def report(what, tally, began):
    summary = ", ".join(f"{amount} {what}" for what, amount in sorted(tally.items()))
    print(f"{what}: {summary}, in {time.monotonic() - began:.0f} s", flush=True)


def run_model(steps, seed):
    # Its files are tiny and never synced, so memory serves, and is faster.
    where = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None
    with tempfile.TemporaryDirectory(prefix="ckptmgr-soak-", dir=where) as folder:
        began = time.monotonic()
        report("model", walk(Path(folder), steps, seed), began)
    print(f"Every promise held in {steps} steps (seed {seed})")


def run_kills(kills, kinds, seed):
    servers.isolate_environment()
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="ckptmgr-soak-")))
        stores = [
            Store("disk", str(folder / "run"))
            if kind == "disk"
            else stack.enter_context(servers.minio()).store()
            for kind in kinds
        ]
        for index, store in enumerate(stores):
            began, share = time.monotonic(), len(range(index, kills, len(stores)))
            report(store.kind, soak(store, share, seed, folder / "cache"), began)
    print(f"No acknowledged checkpoint was lost in {kills} kills (seed {seed})")


def run_node_kills(kills, seed):
    from tests.soak import nodes  # On demand, since it imports torch.distributed.

    with tempfile.TemporaryDirectory(prefix="ckptmgr-soak-") as folder:
        began = time.monotonic()
        report("node-local", nodes.soak(Path(folder), kills, seed), began)
    print(f"No acknowledged checkpoint was lost in {kills} kills of nodes (seed {seed})")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=0, help="of the model test")
    parser.add_argument("--kills", type=int, default=0, help="in all, shared among the stores")
    parser.add_argument("--node-kills", type=int, default=0, help="of a node-local run")
    parser.add_argument("--stores", nargs="+", choices=["disk", "s3"], default=["disk", "s3"])
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if max(options.steps, options.kills, options.node_kills) <= 0:
        parser.error("give --steps, --kills or --node-kills")
    if options.steps > 0:
        run_model(options.steps, options.seed)
    if options.kills > 0:
        run_kills(options.kills, options.stores, options.seed)
    if options.node_kills > 0:
        run_node_kills(options.node_kills, options.seed)


if __name__ == "__main__":
    main()
