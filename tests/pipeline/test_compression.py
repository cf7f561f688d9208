"""A compressed checkpoint does all that a plain one does, through the public names."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import ckptmgr
from ckptmgr import (
    CheckpointConfig,
    CheckpointManager,
    ConfigError,
    CorruptCheckpointError,
    PerRank,
    Sharded,
)
from ckptmgr.cli.app import run as command
from ckptmgr.format.dtypes import DTYPES
from ckptmgr.pipeline import codec
from tests.support.damage import dumps, mutated_json, quickly, with_index
from tests.support.processes import run_nodes

ROWS, COLUMNS = 2400, 256
NBYTES = ROWS * COLUMNS * 4


def weights(seed, rows=ROWS):
    return torch.randn(rows, COLUMNS, generator=torch.Generator().manual_seed(seed)) / 50


def state(seed):
    return {
        "float32": weights(seed),
        "bfloat16": weights(seed + 1, 601).bfloat16(),
        "transposed": weights(seed + 2, 100).t(),
        "zeros": torch.full((300_001,), 0, dtype=torch.int64),
        "mask": weights(seed + 3, 3) > 0,
        "empty": torch.ones(0, 3),
    }


def manager(path, config=(), **options):
    config = {"compression": "zstd", "shard_size": "1MiB", **dict(config)}
    return CheckpointManager(path, config=config, **options)


def assert_resumes(own, seed):
    found = {name: torch.ones_like(tensor) for name, tensor in state(seed).items()}
    checkpoint = own.resume({"state": found})
    torch.testing.assert_close(found, state(seed), rtol=0, atol=0)
    return checkpoint


def shards(checkpoint):
    return sorted(Path(checkpoint.path).glob("*.zshard"))


def flip(path, at):
    data = bytearray(path.read_bytes())
    data[at % len(data)] ^= 1
    path.write_bytes(data)


def test_it_is_smaller_says_by_how_much_and_is_no_safetensors(tmp_path, capsys):
    with CheckpointManager(tmp_path, config={"shard_size": "1MiB"}) as plain:
        before = plain.save({"state": state(0)})
        assert command(["ls", str(tmp_path)]) == 0
        assert "compression" not in capsys.readouterr().out
        with manager(tmp_path) as own:
            saved = own.save({"state": state(0)})
        assert assert_resumes(plain, 0) == saved
        # Neither kind of shard may stand in for the other.
        assert saved.stats.bytes_reused == plain.save({"state": state(0)}).stats.bytes_reused == 0
    less = saved.bytes_saved_by_compression
    files = list(Path(saved.path).iterdir())
    assert {path.suffix for path in files} == {".json", ".zshard"}
    plain_bytes = sum(path.stat().st_size for path in Path(before.path).glob("*.safetensors"))
    assert less == plain_bytes - sum(path.stat().st_size for path in shards(saved))
    assert less == saved.stats.bytes_saved_by_compression > 2_400_000 + 0.15 * NBYTES
    assert saved.stats.bytes_written == saved.nbytes
    manifest = json.loads(Path(saved.path, "manifest.json").read_bytes())
    assert (manifest["format"], manifest["requires"]) == (2, ["zstd"])
    for name in ("manifest.json", "index.json"):
        text = Path(before.path, name).read_text()
        assert "frames" not in text and "compression" not in text
    assert command(["ls", str(tmp_path)]) == 0
    assert (
        f"saves {less / 1e6:.3g} MB ({less / (less + saved.nbytes):.0%})" in capsys.readouterr().out
    )


@quickly(4)
@given(data=st.data())
@pytest.mark.parametrize("kind", ["noise", "few values", "runs"])
def test_every_bit_of_every_dtype_comes_back(tmp_path_factory, kind, data):
    generator = torch.Generator().manual_seed(data.draw(st.integers(0, 99)))
    tensors = {}
    for name in (name for name in DTYPES if hasattr(torch, name)):
        dtype = getattr(torch, name)
        count = data.draw(st.sampled_from([20_011, 1, 77])) * dtype.itemsize
        top = 2 if name == "bool" else 256 if kind == "noise" else 5
        raw = torch.randint(top, (count,), dtype=torch.uint8, generator=generator)
        tensors[name] = (raw.sort().values if kind == "runs" else raw).view(dtype)
    run = tmp_path_factory.mktemp("run")
    with manager(run, {"shard_size": data.draw(st.sampled_from(["1MiB", "70kB"]))}) as own:
        own.save({"t": tensors})
    found = ckptmgr.load(run)["t"]
    for name, tensor in tensors.items():
        assert found[name].dtype == tensor.dtype
        assert torch.equal(found[name].view(torch.uint8), tensor.view(torch.uint8)), name


@pytest.mark.parametrize(
    "config",
    [
        {},
        {"writer": {"decoupled": True}},
        {"writer": {"type": "python"}},
        {"memory_budget": "200kB", "shard_size": "1GiB"},
    ],
    ids=str,
)
def test_async_saves_store_what_blocking_ones_do_and_reuse_it(tmp_path, config):
    with manager(tmp_path / "blocking", config) as own:
        blocking = own.save({"state": state(0)})
    with manager(tmp_path / "async", config) as own:
        first = own.save_async({"state": state(0)}).result()
        second = own.save_async({"state": state(0)}).result()
        assert_resumes(own, 0)
    assert [p.read_bytes() for p in shards(first)] == [p.read_bytes() for p in shards(blocking)]
    assert second.stats.bytes_reused == sum(path.stat().st_size for path in shards(first))
    assert second.stats.bytes_saved_by_compression == blocking.bytes_saved_by_compression
    assert max(path.stat().st_size for path in shards(first)) < 1 << 20


def test_a_new_manager_reuses_unchanged_shards_without_compressing_them(tmp_path, monkeypatch):
    with manager(tmp_path) as own:
        own.save({"base": weights(0), "head": weights(1, 9)})
    seen, encode = [], codec.encode
    monkeypatch.setattr(codec, "encode", lambda *args: seen.append(len(args[0])) or encode(*args))
    changed = weights(0)
    changed[1100, 7] += 1
    with manager(tmp_path) as own:
        own.save({"base": changed, "head": weights(1, 9)})
    assert sum(seen) == pytest.approx(1 << 20, rel=0.01)
    assert torch.equal(ckptmgr.load(tmp_path)["base"], changed)


def test_a_save_sees_nan_among_compressed_weights(tmp_path):
    objs = {"model": {"0.weight": torch.full((99,), torch.nan)}}
    with manager(tmp_path) as own:
        assert own.save(objs).saw_nan and own.save_async(objs).result().saw_nan


def test_a_bucket_the_cache_and_slices_move_only_stored_bytes(s3_store, tmp_path):
    where = {"path": s3_store.url, **s3_store.kwargs}
    with manager(**where, cache_dir=tmp_path / "a") as own:
        saved = own.save({"state": state(0)})
        assert saved.stats.bytes_uploaded == saved.nbytes
        assert assert_resumes(own, 0).stats.bytes_downloaded == 0
    with manager(**where, cache_dir=tmp_path / "b") as own:
        assert assert_resumes(own, 0).stats.bytes_downloaded == saved.nbytes
        assert assert_resumes(own, 0).stats.bytes_downloaded == 0
    with manager(**where, cache_dir=tmp_path / "c") as own:
        own.save({"state": state(1)})
        shutil.rmtree(tmp_path / "c")
        again = own.save({"state": state(1)})
        assert again.stats.bytes_reused > 0.99 * again.nbytes
        assert_resumes(own, 1)
    with (
        s3_store.behind_proxy() as (seen, proxy),
        ckptmgr.open_checkpoint(seen.url, **seen.kwargs, cache_dir=False) as reader,
    ):
        part = reader.slice("state/float32")[700:720, 3:9]
        assert torch.equal(part, weights(1)[700:720, 3:9])
        assert proxy.downloaded("zshard") <= 3 << 16
        assert torch.equal(dict(reader.items())["state/bfloat16"], state(1)["bfloat16"])


def test_mirrors_copies_and_rollbacks_keep_the_stored_bytes(tmp_path, capsys):
    run, mirror, copy = (tmp_path / name for name in ("run", "mirror", "copy"))
    with manager(run, mirrors=[mirror]) as own:
        first = own.save({"state": state(0)})
        own.save({"state": state(1)})
        again = own.rollback(first)
        assert again.bytes_saved_by_compression == first.bytes_saved_by_compression
        assert_resumes(own, 0)
        last = own.save({"state": state(0)})
        assert last.stats.bytes_reused > 0.99 * last.nbytes
    assert ckptmgr.copy_checkpoints(mirror, copy)[-1].id == last.id
    with CheckpointManager(copy) as own:
        copied = assert_resumes(own, 0)
    assert [p.read_bytes() for p in shards(copied)] == [p.read_bytes() for p in shards(first)]
    flip(shards(last)[0], 70_000)
    with manager(run, mirrors=[mirror]) as own:
        assert assert_resumes(own, 0).id == last.id
    ckptmgr.export_checkpoint(copy, tmp_path / "out.pt")
    assert torch.equal(torch.load(tmp_path / "out.pt")["state"]["float32"], weights(0))
    with CheckpointManager(tmp_path / "plain") as own:
        plain = own.save({"state": state(0)})
    for other, changed in ((plain.path, 0), (run / "checkpoint.0", 0), (run / "checkpoint.1", 4)):
        command(["diff", copied.path, str(other)])
        assert f"{changed} changed, 0 added" in capsys.readouterr().out


@pytest.fixture(scope="module")
def two_saves(tmp_path_factory):
    run = tmp_path_factory.mktemp("run")
    with manager(run, {"incremental": False}) as own:
        return run, [own.save({"w": weights(seed, 200)}) for seed in (0, 1)]


@quickly(25)
@given(at=st.integers(0, 1 << 18), how=st.sampled_from(["flip", "cut", "zero"]))
def test_a_damaged_block_never_reaches_the_decoder(two_saves, at, how):
    run, (older, newer) = two_saves
    (path,) = shards(newer)
    good = path.read_bytes()
    at %= len(good) - 100
    middle = {"flip": bytes([good[at] ^ 1]), "cut": b"", "zero": bytes(100)}[how]
    path.write_bytes(good[:at] + middle + (good[at + len(middle) :] if middle else b""))
    sound, decode = good + shards(older)[0].read_bytes(), codec.decode

    def checked(stored, *rest):
        assert bytes(stored) in sound
        return decode(stored, *rest)

    try:
        with pytest.MonkeyPatch.context() as patch, manager(run) as own:
            patch.setattr(codec, "decode", checked)
            assert own.resume({"w": (found := weights(9, 200))}) == older
            assert torch.equal(found, weights(0, 200))
            with pytest.raises(CorruptCheckpointError, match=r"checksum|cut short"):
                own.verify(newer)
    finally:
        path.write_bytes(good)


@quickly(60)
@given(data=st.data())
def test_a_forged_record_of_a_shard_is_damage_or_changes_nothing(two_saves, tmp_path_factory, data):
    folder = tmp_path_factory.mktemp("forged") / "checkpoint.0"
    shutil.copytree(two_saves[1][0].path, folder)
    index = json.loads((folder / "index.json").read_bytes())
    (record,) = index["shared"]["files"]
    record["frames"] = data.draw(mutated_json(record["frames"]))
    (folder / "index.json").write_bytes(dumps(index))
    manifest = folder / "manifest.json"
    manifest.write_bytes(with_index(manifest.read_bytes(), dumps(index)))
    try:
        found = ckptmgr.load(folder)
    except CorruptCheckpointError:
        return
    assert torch.equal(found["w"], weights(0, 200))


def test_a_large_tensor_of_zeros_may_exceed_its_checkpoint(tmp_path, monkeypatch):
    monkeypatch.setattr("ckptmgr.pipeline.load.saved._TRUSTED_BYTES", 1000)
    with manager(tmp_path) as own:
        assert own.save({"zeros": torch.zeros(1 << 20)}).nbytes < 6000
    assert torch.equal(ckptmgr.load(tmp_path)["zeros"], torch.zeros(1 << 20))


def test_a_missing_library_says_what_to_install_and_is_never_damage(tmp_path, monkeypatch):
    run, events = tmp_path / "run", []
    with CheckpointManager(run) as plain, manager(run) as own:
        plain.save({"w": weights(0, 9)})
        saved = own.save({"w": weights(1, 9)})
    monkeypatch.setitem(sys.modules, "zstandard", None)
    with pytest.raises(ConfigError, match="pip install zstandard"):
        manager(run)
    with CheckpointManager(run, on_event=events.append) as plain:
        with pytest.raises(ConfigError, match=r"checkpoint\.1 is compressed.*pip install zstand"):
            plain.resume({"w": (live := weights(2, 9))})
        assert torch.equal(live, weights(2, 9))
        plain.verify(saved)
    assert "damaged" not in [event.kind for event in events]
    assert len(ckptmgr.copy_checkpoints(run, tmp_path / "copy")) == 2


def test_the_setting_is_checked_and_deepspeed_s_own_compression_is_not_ours():
    with pytest.raises(ConfigError, match=r"compression is 'gzip'.*zstd"):
        CheckpointConfig(compression="gzip")
    theirs = {"train_batch_size": 8, "compression_training": {}, "checkpoint": {}}
    assert CheckpointConfig.read(theirs).compression is None


def test_gc_collects_the_compressed_shards_of_a_removal_that_was_cut_short(tmp_path):
    with manager(tmp_path) as own:
        first, _ = (own.save({"w": weights(seed, 9)}) for seed in (0, 1))
        Path(first.path).rename(f"{first.path}.tmp")
    assert command(["gc", str(tmp_path), "--yes", "--older-than", "0s"]) == 0
    assert [path.parent.name for path in tmp_path.rglob("*.zshard")] == ["checkpoint.1"]


def test_the_first_release_refuses_it(two_saves, on_release):
    snippet = """
import sys, ckptmgr
try:
    ckptmgr.CheckpointManager(sys.argv[1]).verify()
except ckptmgr.UnsupportedFormatError:
    print("refused")
"""
    assert on_release(snippet, two_saves[0]).strip() == "refused"


def test_bench_compares_it_with_plain_saves(tmp_path, capsys):
    line = ["bench", str(tmp_path), "--size", "1MB", "--rounds", "1", "--compression", "zstd"]
    assert command([*line, "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert 0.8 < result["compressed"]["stored_nbytes"] / result["nbytes"] < 0.86
    assert result["compressed"]["load"]["seconds"] != result["load"]["seconds"]
    assert command(line) == 0
    assert "load, compressed" in capsys.readouterr().out
    assert list(tmp_path.iterdir()) == []


def _rows_to_columns(rank, folder, run):
    whole, half, shape = weights(0), ROWS // 2, (ROWS, COLUMNS)
    rows = Sharded(whole[rank * half :][:half], offset=(rank * half, 0), shape=shape)
    with manager(run, backend="object") as own:
        saved = own.save({"w": rows, "same": weights(1), "own": PerRank(weights(rank, 70))})
    columns, same, mine = torch.zeros(ROWS, COLUMNS // 2), weights(9), weights(9, 70)
    part = Sharded(columns, offset=(0, rank * COLUMNS // 2), shape=shape)
    with manager(run, {"peer_reads": True}, backend="object") as own:
        shared = own.resume({"w": part, "same": same, "own": PerRank(mine)}).stats
    assert torch.equal(columns, whole.chunk(2, 1)[rank])
    assert torch.equal(same, weights(1)) and torch.equal(mine, weights(rank, 70))
    third = ROWS // 3
    bounds = (third, ROWS) if rank else (0, third)
    part = torch.zeros(bounds[1] - bounds[0], COLUMNS)
    with manager(run, {"peer_reads": False}, backend="object", cache_dir=False) as own:
        alone = own.resume({"w": Sharded(part, offset=(bounds[0], 0), shape=shape)}).stats
    assert torch.equal(part, whole[slice(*bounds)])
    assert alone.bytes_downloaded < 1.2 * 0.85 * part.nbytes
    with manager(folder / "local", node_local=True) as own:
        own.save({"w": rows})
        assert own.save_async({"w": rows}).result().stats.bytes_reused > 0.8 * NBYTES / 2
    if rank == 1:
        shutil.rmtree(folder / "local")
    with manager(folder / "local", node_local=True) as own:
        own.resume({"w": same})
    assert torch.equal(same, whole)
    return saved, shared


def test_ranks_reshard_it_pass_it_between_nodes_and_survive_the_loss_of_one(tmp_path):
    results = run_nodes([tmp_path / "a", tmp_path / "b"], _rows_to_columns, tmp_path / "run")
    less = sum(saved.stats.bytes_saved_by_compression for saved, _ in results)
    assert results[0][0].bytes_saved_by_compression == less > 0.3 * NBYTES
    for _, stats in results:
        assert stats.bytes_downloaded < 20_000
        assert stats.bytes_from_peers == pytest.approx(0.84 * NBYTES, rel=0.03)
