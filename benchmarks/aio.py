"""ckptmgr_aio against fio, torch.save and DeepSpeed's FastFileWriter.

Peers that are missing are skipped, with a note. To have them:

    apt-get install fio libaio-dev g++
    pip install --no-deps --target .bench/deepspeed deepspeed==0.20.3 einops hjson msgpack \\
        ninja py-cpuinfo

DeepSpeed also needs pydantic and psutil, and compiles its extension on the first run.
"""

import json
import os
import shutil
import subprocess
import sys
import time
from functools import partial
from types import SimpleNamespace

import torch

import ckptmgr_aio
from benchmarks import states
from benchmarks.harness import BENCH, KIB, MIB, ratio, sync, timed
from ckptmgr_aio import AioHandle
from ckptmgr_aio.sizes import format_size

# Block size and queue depth. They lie on both sides of the point where `auto` changes engine.
SHAPES = [(128 * KIB, 32), (MIB, 8), (8 * MIB, 8)]
FORMS = {"zip": True, "legacy": False}


def fio(path, operation, size, block, depth):
    """The seconds that fio reports for itself, which leave out its start."""
    command = ["fio", "--name=peer", f"--filename={path.name}", f"--rw={operation}"]
    command += [f"--size={size}", f"--bs={block}", f"--iodepth={depth}", "--ioengine=libaio"]
    command += ["--direct=1", "--end_fsync=1", "--output-format=json"]
    output = subprocess.run(command, cwd=path.parent, check=True, capture_output=True).stdout
    return size / json.loads(output)["jobs"][0][operation]["bw_bytes"]


def handle(bench):
    """All overwrite, or read, the same file."""
    size = max(int(states.REFERENCE_BYTES * bench.scale) // (8 * MIB), 1) * 8 * MIB
    path = bench.folder / "data"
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
                        each.engine: partial(timed, each.pread, data, path)
                        if operation == "read"
                        else partial(timed, each.pwrite, data, path, durable=True)
                        for each in (native, threads)
                    }
                    if shutil.which("fio"):
                        contenders["fio"] = partial(fio, path, operation, size, block, depth)
                    title = f"AioHandle {operation}, {format_size(block)} blocks, depth {depth}"
                    seconds = bench.race(title, contenders)
                    if "fio" in seconds:
                        speed = ratio(seconds, "fio", auto)
                        bench.figure(f"{title}, speed against fio", speed, "x", at_least=0.9)


def deepspeed_writer():
    """A function that opens DeepSpeed's writer with our default sizes, or None if it is absent."""
    home = BENCH / "deepspeed"
    sys.path.append(str(home))
    os.environ["PATH"] += os.pathsep + str(home / "bin")
    os.environ.setdefault("TORCH_EXTENSIONS_DIR", str(BENCH / "torch_extensions"))
    try:
        from deepspeed.io import FastFileWriter, FastFileWriterConfig, fast_file_writer
        from deepspeed.ops.op_builder import AsyncIOBuilder

        theirs = AsyncIOBuilder().load(verbose=False).aio_handle(8 * MIB, 8, False, True, 1)
    except (ImportError, RuntimeError) as error:
        print(f"SKIPPED: DeepSpeed is not usable ({error})")
        return None
    # Its helper extension does not exist for the CPU; this does the one thing asked of it.
    helper = SimpleNamespace(cast_to_byte_tensor=lambda ts: [t.view(torch.uint8) for t in ts])
    fast_file_writer.UtilsBuilder = lambda: SimpleNamespace(load=lambda: helper)
    buffer = theirs.new_cpu_locked_tensor(64 * MIB, torch.empty(0, dtype=torch.uint8))
    return lambda path: FastFileWriter(str(path), FastFileWriterConfig(theirs, buffer))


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


def torch_files(bench):
    state, folder = states.reference(bench.scale), bench.folder
    path = folder / "state.pt"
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
        contenders = {name: partial(time_save, save, zipped) for name, save in savers.items()}
        seconds = bench.race(f"A torch file in {form} form: durable save", contenders)
        for peer in list(seconds)[1:]:
            label = f"ckptmgr_aio.save in {form} form, time against {peer}"
            bench.figure(label, ratio(seconds, "ckptmgr_aio.save", peer), "x", at_most=1)
        time_save(ckptmgr_aio.save, zipped)
        loaders = {"ckptmgr_aio.load": ckptmgr_aio.load, "torch.load": torch.load}
        contenders = {name: partial(time_load, load) for name, load in loaders.items()}
        bench.race(f"A torch file in {form} form: cold load", contenders)
