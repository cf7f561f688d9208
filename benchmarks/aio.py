"""Measures ckptmgr_aio against fio, torch.save and DeepSpeed's FastFileWriter.

    python benchmarks/aio.py [--quick] [--folder DIR] [--rounds N] [--only handle|save] [--json F]

Contenders take turns in shuffled order, every write includes fsync, and every load starts cold.
Peers that are missing are skipped, with a note. To have them:

    apt-get install fio libaio-dev g++
    pip install --no-deps --target .bench/deepspeed deepspeed==0.20.3 einops hjson msgpack \\
        ninja py-cpuinfo

DeepSpeed also needs pydantic and psutil, and compiles its extension on the first run.
"""

import argparse
import json
import os
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import torch

import ckptmgr_aio
from ckptmgr_aio import AioHandle
from ckptmgr_aio.sizes import format_size, parse_size

BENCH = Path(__file__).resolve().parent.parent / ".bench"
KIB, MIB = 1 << 10, 1 << 20
# Block size and queue depth. They lie on both sides of the point where `auto` changes engine.
SHAPES = [(128 * KIB, 32), (MIB, 8), (8 * MIB, 8)]
FORMS = {"zip": True, "legacy": False}


def timed(call, *args, **options):
    start = time.perf_counter()
    call(*args, **options)
    return time.perf_counter() - start


def sync(path):
    """Make a file or a folder durable, and drop it from the page cache."""
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
        os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)
    finally:
        os.close(fd)


def race(contenders, rounds):
    """The seconds that each contender reports in each round, after one round to warm up."""
    seconds = defaultdict(list)
    order = list(contenders)
    for round_ in range(rounds + 1):
        for name in random.Random(round_).sample(order, len(order)):
            seconds[name].append(contenders[name]())
    return {name: seconds[name][1:] for name in order}


def report(title, seconds, nbytes):
    print(f"\n{title}")
    for name, times in seconds.items():
        median = statistics.median(times)
        spread = f"({min(times):.3f} to {max(times):.3f})"
        print(f"  {name:<28}{median:8.3f} s {spread:<20}{nbytes / median / 1e9:6.2f} GB/s")
    return {name: statistics.median(times) for name, times in seconds.items()}


def verdict(claim, ratio, target):
    outcome = "met" if ratio >= target else "MISSED"
    print(f"  {claim}: {ratio:.2f} times its speed, target {target:.2f}: {outcome}")


def fio(path, operation, size, block, depth):
    """The seconds that fio reports for itself, which leave out its start."""
    command = ["fio", "--name=peer", f"--filename={path.name}", f"--rw={operation}"]
    command += [f"--size={size}", f"--bs={block}", f"--iodepth={depth}", "--ioengine=libaio"]
    command += ["--direct=1", "--end_fsync=1", "--output-format=json"]
    output = subprocess.run(command, cwd=path.parent, check=True, capture_output=True).stdout
    return size / json.loads(output)["jobs"][0][operation]["bw_bytes"]


def bench_handle(folder, size, rounds):
    """All overwrite, or read, the same file."""
    size = max(size - size % (8 * MIB), 8 * MIB)
    path, results = folder / "data", {}
    if not shutil.which("fio"):
        print("SKIPPED: fio is not installed")
    with AioHandle() as owner:
        data = owner.new_cpu_locked_tensor(size // 8, torch.int64).random_()
        owner.pwrite(data, path, durable=True)
        for block, depth in SHAPES:
            with (
                AioHandle(block, depth, engine="native") as native,
                AioHandle(block, depth, engine="threads") as threads,
            ):
                auto = AioHandle(block, depth).engine
                for operation in ("write", "read"):
                    contenders = {
                        handle.engine: partial(timed, handle.pread, data, path)
                        if operation == "read"
                        else partial(timed, handle.pwrite, data, path, durable=True)
                        for handle in (native, threads)
                    }
                    if shutil.which("fio"):
                        contenders["fio"] = partial(fio, path, operation, size, block, depth)
                    title = f"{operation}, blocks of {format_size(block)}, depth {depth}"
                    results[title] = race(contenders, rounds)
                    medians = report(title, results[title], size)
                    faster = min(("native", "threads"), key=medians.get)
                    print(f"  auto takes {auto}; {faster} was faster")
                    if "fio" in medians:
                        verdict("auto against fio", medians["fio"] / medians[auto], 0.9)
    path.unlink()
    return results


def make_state(size):
    """The shapes of GPT-2 small with Adam's two moments, with rows scaled to about `size` bytes."""
    layer = [(768,)] * 6 + [(2304,), (3072,), (768, 2304), (768, 768), (768, 3072), (3072, 768)]
    shapes = ([(50257, 768), (1024, 768), (768,), (768,)] + 12 * layer) * 3
    scale = size / sum(4 * torch.Size(shape).numel() for shape in shapes)
    return {
        f"tensor.{i}": torch.rand(max(round(rows * scale), 1), *rest)
        for i, (rows, *rest) in enumerate(shapes)
    }


def deepspeed_writer():
    """A function that opens DeepSpeed's writer with our default sizes, or None if it is absent."""
    home = BENCH / "deepspeed"
    sys.path.append(str(home))
    os.environ["PATH"] += os.pathsep + str(home / "bin")
    os.environ.setdefault("TORCH_EXTENSIONS_DIR", str(BENCH / "torch_extensions"))
    try:
        from deepspeed.io import FastFileWriter, FastFileWriterConfig, fast_file_writer
        from deepspeed.ops.op_builder import AsyncIOBuilder

        handle = AsyncIOBuilder().load(verbose=False).aio_handle(8 * MIB, 8, False, True, 1)
    except (ImportError, RuntimeError) as error:
        print(f"SKIPPED: DeepSpeed is not usable ({error})")
        return None
    # Its helper extension does not exist for the CPU; this does the one thing asked of it.
    helper = SimpleNamespace(cast_to_byte_tensor=lambda ts: [t.view(torch.uint8) for t in ts])
    fast_file_writer.UtilsBuilder = lambda: SimpleNamespace(load=lambda: helper)
    buffer = handle.new_cpu_locked_tensor(64 * MIB, torch.empty(0, dtype=torch.uint8))
    return lambda path: FastFileWriter(str(path), FastFileWriterConfig(handle, buffer))


def save_with_torch(state, path, **options):
    with open(path, "wb") as file:
        torch.save(state, file, **options)
        file.flush()
        os.fsync(file.fileno())
    sync(path.parent)


def save_with_deepspeed(open_writer, state, path, **options):
    writer = open_writer(path)
    torch.save(state, writer, **options)
    writer.close()  # This syncs the file.
    sync(path.parent)


def bench_save(folder, size, rounds):
    state = make_state(size)
    nbytes = sum(tensor.nbytes for tensor in state.values())
    path, results = folder / "state.pt", {}
    savers = {"ckptmgr_aio.save": ckptmgr_aio.save, "torch.save": save_with_torch}
    if open_writer := deepspeed_writer():
        savers["DeepSpeed"] = partial(save_with_deepspeed, open_writer)

    def time_save(save, zipped):
        path.unlink(missing_ok=True)
        sync(folder)
        return timed(save, state, path, _use_new_zipfile_serialization=zipped)

    def time_load(load):
        sync(path)
        start = time.perf_counter()
        loaded = load(path)
        seconds = time.perf_counter() - start
        if not all(torch.equal(loaded[key], state[key]) for key in state):
            raise SystemExit(f"{load} gave other values than were saved")
        return seconds

    for form, zipped in FORMS.items():
        title = f"save, {form} form"
        contenders = {name: partial(time_save, save, zipped) for name, save in savers.items()}
        results[title] = race(contenders, rounds)
        medians = report(title, results[title], nbytes)
        ours = medians.pop("ckptmgr_aio.save")
        for peer, seconds in medians.items():
            verdict(f"against {peer}", seconds / ours, 1.0)

        title = f"cold load, {form} form"
        time_save(ckptmgr_aio.save, zipped)
        loaders = {"ckptmgr_aio.load": ckptmgr_aio.load, "torch.load": torch.load}
        results[title] = race({k: partial(time_load, v) for k, v in loaders.items()}, rounds)
        report(title, results[title], nbytes)
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--folder", type=Path, default=BENCH, help="on the disk to measure")
    parser.add_argument("--quick", action="store_true", help="256 MiB and 3 rounds")
    parser.add_argument("--size", type=parse_size, help="default: 1.49GB")
    parser.add_argument("--rounds", type=int, help="default: 5")
    parser.add_argument("--only", choices=["handle", "save"])
    parser.add_argument("--json", type=Path, help="also write every timing to this file")
    args = parser.parse_args()
    size = args.size or (256 * MIB if args.quick else 1_493_277_696)
    rounds = args.rounds or (3 if args.quick else 5)
    print(f"{size / 1e9:.2f} GB, {os.cpu_count()} cores; median and range of {rounds} rounds")
    args.folder.mkdir(parents=True, exist_ok=True)
    results = {}
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        for name, bench in (("handle", bench_handle), ("save", bench_save)):
            if args.only in (None, name):
                results |= bench(Path(folder), size, rounds)
    if args.json:
        args.json.write_text(json.dumps({"bytes": size, "seconds": results}, indent=2))


if __name__ == "__main__":
    main()
