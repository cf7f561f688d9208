"""The arguments and the output of `python -m ckptmgr_aio`."""

import argparse
import json
import os
import signal
import sys
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from ckptmgr_aio.bench.measure import Plan, Result, measure
from ckptmgr_aio.bench.tune import grid, tune
from ckptmgr_aio.buffers import MIB
from ckptmgr_aio.handle import AioHandle
from ckptmgr_aio.sizes import format_size, parse_size


def _size(text: str) -> int:
    try:
        size = parse_size(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    if not size:
        raise argparse.ArgumentTypeError("a size must be above 0")
    return size


def _count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number, 1 or more")
    return int(text)


def _flag(text: str) -> bool:
    if text.lower() not in ("true", "false"):
        raise argparse.ArgumentTypeError(f"{text!r} is neither true nor false")
    return text.lower() == "true"


def _list_of(parse: Any) -> dict[str, Any]:
    """The options of an argument that may be repeated, or hold comma-separated values."""
    return {"action": "extend", "type": lambda text: [parse(item) for item in text.split(",")]}


_KNOBS = {
    "block_size": (_size, "SIZE"),
    "queue_depth": (_count, "N"),
    "single_submit": (_flag, "BOOL"),
    "overlap_events": (_flag, "BOOL"),
    "intra_op_parallelism": (_count, "N"),
    "engine": (str.lower, "auto|native|threads"),
}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m ckptmgr_aio",
        description="Measure reads and durable writes on a disk. Sizes, devices and the handle's "
        "settings take several values, separated by commas. The files are removed afterwards.",
    )
    add = parser.add_argument
    add("folders", nargs="*", metavar="FOLDER", help="one per process, round-robin (default: .)")
    add("--write", action="store_true", help="measure writes (default: writes and reads)")
    add("--read", action="store_true", help="measure reads")
    add("--size", **_list_of(_size), help="bytes that each process holds and moves (default: 1GiB)")
    add("--loops", type=_count, default=3, metavar="N", help="times to measure each (default: 3)")
    add("--new-file", action="store_true", help="a new file in each loop, not the same one")
    add("--processes", type=_count, metavar="N", help="default: one for each folder or device")
    add("--device", **_list_of(str), help="cpu, cuda:0, ...; round-robin (default: cpu)")
    add("--tune", action="store_true", help='sweep the settings not given; print the best "aio"')
    add("--json", action="store_true", help="print JSON, not a table")
    group = parser.add_argument_group("the handle's settings")
    for knob, (parse, metavar) in _KNOBS.items():
        group.add_argument("--" + knob.replace("_", "-"), **_list_of(parse), metavar=metavar)
    return parser


def _plan(args: argparse.Namespace) -> Plan:
    folders, devices = args.folders or ["."], args.device or ["cpu"]
    for folder in folders:
        if not os.path.isdir(folder):
            raise ValueError(f"{folder} is not a folder; name one on the disk to measure")
    needed = max(len(folders), len(devices))
    if args.processes and args.processes < needed:
        raise ValueError(f"these folders and devices need --processes {needed} or more")
    return Plan(
        folders=folders,
        devices=devices,
        operations=[name for name in ("write", "read") if getattr(args, name)] or ["write", "read"],
        sizes=list(dict.fromkeys(args.size or [1024 * MIB])),
        loops=args.loops,
        processes=args.processes or needed,
        new_file=args.new_file,
    )


def _table(results: Sequence[Result]) -> str:
    header = "op size engine block depth threads submit overlap path GB/s min max"
    rows = [header.split()] + [
        [
            result.operation,
            format_size(result.size),
            result.aio["engine"],
            format_size(result.aio["block_size"]),
            str(result.aio["queue_depth"]),
            str(result.aio["intra_op_parallelism"]),
            "single" if result.aio["single_submit"] else "batch",
            "yes" if result.aio["overlap_events"] else "no",
            "direct" if result.direct else "cached",
            *(f"{rate:.2f}" for rate in (result.gb_per_s, result.slowest, result.fastest)),
        ]
        for result in results
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.rjust, row, widths)) for row in rows)


def _report(args: argparse.Namespace) -> str:
    plan = _plan(args)
    given = {knob: getattr(args, knob) for knob in _KNOBS if getattr(args, knob)}
    for settings in grid(given):
        AioHandle(**settings)  # Refuse bad settings before any file is written.
    results, best = tune(plan, given) if args.tune else (measure(plan, grid(given)), None)
    block = {"aio": best} if best else {}
    if args.json:
        report = {"plan": asdict(plan), "results": [asdict(result) for result in results]}
        return json.dumps(report | block, indent=2)
    return _table(results) + (f"\n\n{json.dumps(block, indent=2)}" if block else "")


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    args = _parser().parse_args(argv)
    # Unwind on SIGTERM as on Ctrl-C, so that the files are removed then too.
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        sys.stdout.write(_report(args) + "\n")
    except (OSError, ValueError, RuntimeError) as error:
        sys.stderr.write(f"error: {error}\n")
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    finally:
        signal.signal(signal.SIGTERM, previous)
    return 0
