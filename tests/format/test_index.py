import copy
import json
from math import prod

import pytest
from hypothesis import given

from ckptmgr.errors import CorruptCheckpointError, UnsupportedFormatError
from ckptmgr.format.boxes import inside
from ckptmgr.format.dtypes import ITEMSIZE
from ckptmgr.format.files import name_problem
from ckptmgr.format.index import decode_index, decode_section, encode
from tests.support.damage import dumps, mutated_bytes, mutated_json, quickly, record_of
from tests.support.fake import build_checkpoint

MANIFEST = build_checkpoint(ranks=[{}, {}]).manifest
SECTION = {
    "objects": {"own": ["tensor", "own"]},
    "tensors": {"own": ["int64", [], [[[], [], 0, 16]], None, None]},
    "pieces": {"tiled": [[[0, 0], [2, 2], 0, 0]]},
    "files": [record_of("rank.safetensors", bytes(24))],
}
INDEX = {
    "shared": {
        "objects": {"model": ["dict", {"w": ["tensor", "w"], "t": ["tensor", "tiled"]}]},
        "tensors": {
            "w": ["float32", [2, 3], [[[0, 0], [1, 3], 0, 8], [[1, 0], [1, 3], 0, 20]], None, None],
            "tiled": ["float32", [4, 2], [], 0, None],
        },
        "files": [record_of("model.safetensors", bytes(32)), record_of("files/o/x", b"")],
    },
    "ranks": [{"section": SECTION}, {"file": record_of("index.00001.json", b"{}")}],
    "tilings": [[[[0, 0], [2, 2], 0], [[2, 0], [2, 2], 1]]],
    "is_list": False,
}
W, TILED = "shared/tensors/w", "shared/tensors/tiled"


def changed(path, value):
    document = node = copy.deepcopy(INDEX)
    *steps, last = (int(step) if step.isdigit() else step for step in path.split("/"))
    for step in steps:
        node = node[step]
    node[last] = value
    return dumps(document)


def test_an_index_and_a_section_come_back():
    index = decode_index(dumps(INDEX), MANIFEST, "c")
    assert json.loads(encode(index)) == INDEX
    assert decode_section(dumps(SECTION), index, "c/s") == index.ranks[0].section


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        ("ranks", [], "0 ranks of 2"),
        ("is_list", True, "not its positions"),
        ("shared/files/1/name", "../x", "leads outside"),
        ("shared/files/1/name", "pinned", "reserved name"),
        ("shared/files/1/name", "model.safetensors", "a file twice"),
        ("shared/files/0/size", 1 << 50, "does not fit"),
        ("ranks/1/file/name", "/etc/passwd", "leads outside"),
        ("ranks/1/file/name", "pinned", "reserved name"),
        ("ranks/1/section", {}, "both in place and in a file"),
        ("ranks/0/section/files/0/name", "a/../../x", "leads outside"),
        ("ranks/0/section/pieces/other", [], "unknown tensor"),
        ("ranks/0/section/pieces/w", [[[0, 0], [1, 1], 0, 0]], "which has no tiling"),
        ("ranks/0/section/tensors/own/3", 0, "belongs to one rank"),
        (f"{W}/1", [1] * 65, "impossible shape"),
        (f"{W}/1", [-2, -3], "impossible shape"),
        (f"{W}/1", [0, 1 << 40, 1 << 40], "impossible shape"),
        (f"{W}/1", [1 << 40, 3], "do not add up"),
        (f"{W}/2/1/0", [2, 0], "lies outside it"),
        (f"{W}/2/1/2", -1, "outside its file"),
        (f"{W}/2/1/3", 24, "outside its file"),
        (f"{W}/2/1/3", 18, "not aligned"),
        ("shared/tensors/again", INDEX["shared"]["tensors"]["w"], "more bytes than its files"),
        (f"{TILED}/3", 1, "tiling that is not there"),
        (f"{TILED}/1", [1 << 40, 2], "tiles of tensor 'tiled' do not add up"),
        ("tilings/0/1/2", 2, "names no rank"),
        ("tilings/0/1/0", [3, 0], "lies outside it"),
    ],
)
def test_each_way_that_an_index_is_bad_has_its_message(path, value, message):
    with pytest.raises(CorruptCheckpointError, match=message):
        decode_index(changed(path, value), MANIFEST, "c")


def test_an_unknown_dtype_is_no_damage():
    with pytest.raises(UnsupportedFormatError, match=r"dtype 'float31'.*Upgrade"):
        decode_index(changed(f"{W}/0", "float31"), MANIFEST, "c")


def test_nesting_past_the_limit_is_refused():
    data = changed("shared/objects/model", "here").replace(b'"here"', b"[" * 10**5 + b"]" * 10**5)
    with pytest.raises(CorruptCheckpointError, match=r"c/index\.json is nested too deeply"):
        decode_index(data, MANIFEST, "c")


@quickly(1000)
@given(mutated_json(INDEX).map(dumps) | mutated_bytes(dumps(INDEX)))
def test_a_changed_index_is_refused_or_safe_to_act_on(data):
    try:
        index = decode_index(data, MANIFEST, "c")
    except (CorruptCheckpointError, UnsupportedFormatError):
        return
    for section in [index.shared, *(rank.section for rank in index.ranks if rank.section)]:
        assert not any(name_problem(record.name) for record in section.files)
        held = [(entry, entry.pieces) for entry in section.tensors.values()]
        held += [(index.shared.tensors[name], pieces) for name, pieces in section.pieces.items()]
        for entry, pieces in held:
            itemsize = ITEMSIZE[entry.dtype]
            if entry.tiling is None:
                assert prod(entry.shape) * itemsize <= sum(file.size for file in section.files)
            for piece in pieces:
                assert inside((piece.offset, piece.shape), entry.shape)
                assert min(piece.file, piece.start) >= 0
                assert piece.start + prod(piece.shape) * itemsize <= section.files[piece.file].size


HUGE = {"name": "s", "size": 1 << 31, "block": 1 << 23, "sums": "A" * 5462 + "=="}


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        *(
            ("shared/files/1/name", name, "reserved name")
            for name in ("manifest.json", "index.json", "remove", "claim.json", "pinned/below")
        ),
        ("ranks", [{}] * 3, "3 ranks of 2"),
        ("ranks/1/file", HUGE, "past the limit"),
        ("ranks/0/section/pieces/tiled", [[[0, 0], [2, 2], 0, 0]] * 2, "more bytes than its files"),
        (f"{W}/2", [[[0, 0], [1, 3], 0, 8], [[0, 0], [2, 3], 0, 8]], "do not add up"),
        (f"{W}/2", [[[1, 0], [2, 3], 0, 8]], "lies outside it"),
        (f"{W}/2/1/2", 2, "outside its file"),
        (f"{W}/2/1/2", -2, "outside its file"),
        (f"{W}/2/1/3", -4, "outside its file"),
        (f"{TILED}/3", -1, "tiling that is not there"),
        ("shared/tensors/longer", ["float32", [5, 2], [], 0], "'longer' do not add up"),
        ("tilings/0/1/2", -1, "names no rank"),
    ],
)
def test_each_limit_of_an_index_holds_on_both_sides(path, value, message):
    with pytest.raises(CorruptCheckpointError, match=message):
        decode_index(changed(path, value), MANIFEST, "c")


def test_a_section_in_its_own_file_is_checked_too():
    index = decode_index(dumps(INDEX), MANIFEST, "c")
    with pytest.raises(CorruptCheckpointError, match=r"c/s has a bad file.*leads outside"):
        decode_section(dumps({"files": [record_of("../x", b"")]}), index, "c/s")
