"""Run sections of the benchmark, each in its own process. It needs Linux and 20 GB of memory."""

import argparse
import importlib
import json
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

from benchmarks.harness import BENCH, Bench
from tests.support import servers

SECTIONS = {
    "disk": "disk",
    "small": "disk",
    "long_list": "disk",
    "growth": "disk",
    "many": "disk",
    "lost": "lost",
    "busy_upload": "lost",
    "stall": "stall",
    "flat_memory": "stall",
    "incremental": "stall",
    "minio": "remote",
    "minio_memory": "remote",
    "slow_links": "remote",
    "listing": "remote",
    "reading": "reading",
    "averaging": "reading",
    "compression": "compression",
    "ranks": "ranks",
    "node_local": "node_local",
    "nodes": "nodes",
    "trainer": "trainer",
    "simulation": "simulation",
    "coordination": "coordination",
    "handle": "aio",
    "torch_files": "aio",
    "command": "command",
}
# These run only when they are named.
ON_GPU = {"stall_on_gpu": "stall"}


def run_section(name, args):
    servers.isolate_environment()
    warnings.filterwarnings("ignore", module="torch.distributed.checkpoint")
    section = getattr(importlib.import_module(f"benchmarks.{(SECTIONS | ON_GPU)[name]}"), name)
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        bench = Bench(Path(folder), args.rounds, args.scale)
        try:
            section(bench)
        except servers.ServerMissingError as error:
            print(f"SKIPPED: {error}")
            return
    found = {name: getattr(bench, name) for name in ("scale", "tables", "figures", "grids")}
    (BENCH / f"{name}.json").write_text(json.dumps(found, indent=1))


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"default: all of {', '.join(SECTIONS)}")
    parser.add_argument("--folder", type=Path, default=BENCH, help="on the disk to measure")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument(
        "--scale", type=float, default=1.0, help="shrink every state, to try it out"
    )
    parser.add_argument("--docs", action="store_true", help="put the last results into the docs")
    args = parser.parse_args()
    if unknown := set(args.sections) - SECTIONS.keys() - ON_GPU.keys():
        parser.error(f"there is no section {min(unknown)}")
    for folder in (BENCH, args.folder):
        folder.mkdir(parents=True, exist_ok=True)
    if args.docs:
        importlib.import_module("benchmarks.docs").update(SECTIONS)
    elif len(args.sections) == 1:
        run_section(args.sections[0], args)
    else:
        options = [f"--{name}={getattr(args, name)}" for name in ("folder", "rounds", "scale")]
        command = [sys.executable, "-m", "benchmarks", *options]
        codes = [subprocess.call([*command, name]) for name in args.sections or SECTIONS]
        sys.exit(any(codes))


if __name__ == "__main__":
    main()
