"""Reads what a location holds, without ckptmgr, so that its faults cannot hide themselves."""

import json
import os
import re
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Copy:
    """One checkpoint in one location. Each save has a step of its own, which identifies it."""

    folder: Path
    number: int
    step: int
    generation: int
    pinned: bool
    files: dict


def copies_in(location):
    """By step, the folders that have a manifest."""
    copies = {}
    for name in os.listdir(location) if location.exists() else ():
        folder = location / name
        if re.fullmatch(r"checkpoint\.\d+", name) and "manifest.json" in os.listdir(folder):
            files = {entry.name: _read(entry.path) for entry in os.scandir(folder)}
            manifest, pinned = json.loads(files["manifest.json"]), files.pop("pinned", None)
            generation = manifest.get("history", {}).get("generation", 0)
            number, step = int(name.split(".")[1]), manifest["step"]
            copies[step] = Copy(folder, number, step, generation, pinned is not None, files)
    return copies


def space_used(*folders):
    """The bytes of all shards below `folders`. Links to one file count once."""
    sizes = {}
    for folder in folders:
        for parent, _, names in os.walk(folder):
            for name in (name for name in names if name.endswith(".safetensors")):
                try:
                    status = os.stat(f"{parent}/{name}")
                except FileNotFoundError:
                    continue
                sizes[status.st_ino] = status.st_size
    return sum(sizes.values())


def flip_bit(path, bit):
    """As a disk does it: in place, and with no new time. Returns the file's new bytes."""
    status, data = path.stat(), bytearray(path.read_bytes())
    data[bit // 8] ^= 1 << bit % 8
    with open(path, "r+b") as file:
        file.write(data)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    return bytes(data)


def _read(path):
    with open(path, "rb", buffering=0) as file:
        return file.read()
