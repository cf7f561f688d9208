"""Format 2: what a save requires, and what readers do with what they do not know."""

import json
from fractions import Fraction

import pytest
import torch

import ckptmgr
from ckptmgr import CheckpointManager, CorruptCheckpointError, PerRank, UnsupportedFormatError
from ckptmgr.cli.app import run as command
from ckptmgr.format import tree
from ckptmgr.format.dtypes import DTYPES
from ckptmgr.format.features import FEATURES, Feature
from ckptmgr.format.manifest import decode_manifest
from tests.support.damage import sealed, with_index
from tests.support.threads import run_threads
from tests.support.transfers import flipped

# These two never change: they are what the first release reads.
FORMAT_1_TAGS = """
    bytearray bytes chain_map complex counter custom date datetime decimal default_dict deque dict
    ellipsis files float fraction frozenset generator int list loader module namespace ndarray
    numpy_dtype numpy_scalar numpy_type object_array optimizer ordered_dict path per_rank pickle
    pure_posix_path pure_windows_path range rng set simple_namespace slice sparse state str tensor
    time timedelta timezone torch_device torch_dtype torch_size tuple user_dict user_list
    user_string uuid"""
FORMAT_1_DTYPES = """
    bfloat16 bits16 bits1x8 bits2x4 bits4x2 bits8 bool complex128 complex32 complex64 float16
    float32 float4_e2m1fn_x2 float64 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz
    float8_e8m0fnu int1 int16 int2 int3 int32 int4 int5 int6 int64 int7 int8 uint1 uint16 uint2
    uint3 uint32 uint4 uint5 uint6 uint64 uint7 uint8"""
THIRD, HALF = Fraction(1, 3), torch.ones(2, dtype=torch.float16)


@pytest.fixture
def features(monkeypatch):
    """Makes a tag and a dtype of format 1 count as new, so that the real writer can use them."""
    monkeypatch.setitem(FEATURES, "fractions", Feature(tags=("fraction",)))
    monkeypatch.setitem(FEATURES, "halves", Feature(dtypes=("float16",)))


def manifest_of(run, number=0):
    return (run / f"checkpoint.{number}/manifest.json").read_bytes()


def version_of(run, number=0):
    fields = json.loads(manifest_of(run, number))
    return fields["format"], fields.get("requires")


def test_every_tag_and_dtype_beyond_format_1_belongs_to_a_feature():
    tags = {tag for feature in FEATURES.values() for tag in feature.tags}
    dtypes = {dtype for feature in FEATURES.values() for dtype in feature.dtypes}
    assert set(tree.TAGS).difference(FORMAT_1_TAGS.split()) == tags
    assert set(DTYPES).difference(FORMAT_1_DTYPES.split()) == dtypes


@pytest.mark.parametrize(
    ("value", "requires"),
    [
        (torch.ones(2), None),
        (["fraction", "float16"], None),
        ({"deep": [(THIRD,)]}, ["fractions"]),
        ({THIRD: 1}, ["fractions"]),
        ([HALF, THIRD], ["fractions", "halves"]),
    ],
)
def test_a_save_requires_what_it_holds_and_no_more(tmp_path, features, value, requires):
    manager = CheckpointManager(tmp_path)
    manager.save({"x": value})
    assert version_of(tmp_path) == (2 if requires else 1, requires)
    assert repr(manager.load()["x"]) == repr(value)


def test_what_one_rank_alone_holds_is_required_too(tmp_path, features):
    values = [0, THIRD, HALF]
    run_threads(3, lambda rank: CheckpointManager(tmp_path).save({"x": PerRank(values[rank])}))
    assert version_of(tmp_path) == (2, ["fractions", "halves"])


def test_a_flipped_bit_in_a_manifest_of_format_2_is_damage(tmp_path, features):
    CheckpointManager(tmp_path).save({"x": THIRD})
    data = manifest_of(tmp_path)
    for at in range(len(data)):
        for bit in range(8):
            with pytest.raises(CorruptCheckpointError):
                decode_manifest(flipped(data, at, bit), "c")


def test_an_unknown_feature_may_change_the_other_fields():
    with pytest.raises(UnsupportedFormatError, match=r"requires 'later'.*Upgrade"):
        decode_manifest(sealed({"format": 2, "requires": ["later"], "index": []}), "c")


def objects(step):
    return {"x": THIRD * step, "own": PerRank(torch.full((2,), float(step)))}


@pytest.fixture(params=["feature", "tag", "dtype"])
def run(request, tmp_path):
    """Checkpoints 0 and 1. The later has something unknown, under valid checksums."""
    run = tmp_path / "run"
    with CheckpointManager(run) as manager:
        manager.save(objects(0))
        manager.save(objects(1))
    manifest, index = manifest_of(run, 1), run / "checkpoint.1/index.json"
    if request.param == "feature":
        manifest = sealed({**json.loads(manifest), "format": 2, "requires": ["whatever"]})
    else:
        known = {"tag": b"fraction", "dtype": b"float32"}[request.param]
        index.write_bytes(index.read_bytes().replace(known, b"whatever"))
        manifest = with_index(manifest, index.read_bytes())
    (run / "checkpoint.1/manifest.json").write_bytes(manifest)
    return run


def numbers_in(run):
    return sorted(int(path.parent.suffix[1:]) for path in run.glob("*/manifest.json"))


def test_what_is_unknown_is_refused_and_no_resume_falls_back(run, tmp_path):
    manager, fresh = CheckpointManager(run), objects(9)
    for use in (
        lambda: manager.resume(fresh),
        manager.load,
        manager.verify,
        lambda: ckptmgr.load(run / "checkpoint.1"),
        lambda: ckptmgr.copy_checkpoints(run, tmp_path / "copy"),
    ):
        with pytest.raises(UnsupportedFormatError, match=r"'whatever'.*Upgrade"):
            use()
    assert (fresh["x"], fresh["own"].value.tolist()) == (3, [9, 9])
    assert numbers_in(tmp_path / "copy") == [0]


def test_the_command_never_calls_it_damaged(run, capsys):
    assert command(["verify", str(run), "--all", "--json"]) == 1
    assert [e["status"] for e in json.loads(capsys.readouterr().out)] == ["ok", "newer format"]
    assert command(["ls", str(run), "--all", "--json"]) == 0
    listed = "newer format" if version_of(run, 1)[1] else "ok"
    assert [e["status"] for e in json.loads(capsys.readouterr().out)] == ["ok", listed]


def test_no_prune_removes_it_but_delete_does(run):
    manager = CheckpointManager(run, keep=1)
    assert manager.prune(verify=True) == []
    for step in (2, 3):
        CheckpointManager(run, keep=1).save(objects(step))
        assert numbers_in(run) == [1, step]
    assert manager.prune() == []
    (run / "checkpoint.1/notes.txt").touch()
    manager.delete(1)
    assert numbers_in(run) == [3]


def test_the_release_reads_format_1_and_neither_reads_nor_prunes_format_2(
    tmp_path, features, on_release
):
    with CheckpointManager(tmp_path) as manager:
        manager.save({"x": torch.ones(2)}, step=1, metrics={"loss": 0.5}, metadata={"a": "é"})
        manager.save({"x": THIRD})
    snippet = """
        import sys, ckptmgr
        from ckptmgr.format import dtypes, tree

        print(*sorted(tree._ARGUMENTS), *sorted(dtypes.DTYPES))
        manager = ckptmgr.CheckpointManager(sys.argv[1], keep=1)
        first = manager.verify(0)
        assert (first.step, first.metrics, first.metadata) == (1, {"loss": 0.5}, {"a": "é"})
        assert manager.load(0)["x"].tolist() == [1, 1]
        try:
            manager.resume({"x": None})
        except ckptmgr.UnsupportedFormatError:
            print("refused")
        manager.save({"x": 2})
        manager.prune(verify=True)
    """
    known = FORMAT_1_TAGS.split() + FORMAT_1_DTYPES.split()
    assert on_release(snippet, tmp_path).split() == [*known, "refused"]
    assert numbers_in(tmp_path) == [1, 2]
    assert CheckpointManager(tmp_path).load(1) == {"x": THIRD}
