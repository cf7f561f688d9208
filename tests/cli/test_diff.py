import math

import numpy as np
import pytest
import torch

from ckptmgr import CheckpointManager, PerRank, Sharded
from ckptmgr.pipeline.load.read_plan import ReadPlan
from tests.support.processes import run_ranks
from tests.support.training import flip_bit

TINY = '{"memory_budget": "64KiB"}'
NAN, INF = float("nan"), float("inf")


def save(path, objs, **config):
    with CheckpointManager(path, config=config) as manager:
        manager.save(objs)


def changes(result):
    assert result.status == 0, result
    return {"/".join(change.pop("path")): change for change in result.json["changes"]}


def test_it_names_what_changed_was_added_and_was_removed(cli, tmp_path):
    same = {"same": torch.tensor([1.0, NAN]), "none": torch.zeros(0, 3), "nan": NAN}
    old = {"w": torch.zeros(3), "shape": torch.zeros(2, 3), "dtype": torch.ones(2), "lr": 0.1}
    new = {"w": -torch.zeros(3), "shape": torch.zeros(3, 2), "dtype": torch.ones(2).half(), "lr": 1}
    save(tmp_path, {"x": same | old | {"flag": 1, "gone": "a"}})
    save(tmp_path, {"x": same | new | {"flag": True, "come": torch.ones(1)}})
    result = cli("diff", tmp_path, 0, 1, "--json")
    assert {key: change["change"] for key, change in changes(result).items()} == {
        **{f"x/{key}": "changed" for key in ("w", "shape", "dtype", "lr", "flag")},
        "x/come": "added",
        "x/gone": "removed",
    }
    assert result.json["unchanged"] == 3
    for options in ([], ["--stats"]):
        text = cli("diff", tmp_path, 0, 1, *options).out
        assert "float32 [2] -> float16 [2]" in text and "0.1 -> 1" in text
        assert text.endswith("5 changed, 1 added, 1 removed, 3 the same\n")
    assert list(changes(cli("diff", tmp_path, 0, 1, "--json", "--key", "x/lr"))) == ["x/lr"]
    assert cli("diff", tmp_path, 0, 1, "--key", "y").is_error(1, "'y'")
    assert cli("diff", tmp_path, 0, 2).is_error(1, "checkpoint.2")


def test_stats_tell_how_much_and_where_nan_appeared_across_slabs(cli, tmp_path):
    a = torch.randn(300, 100, generator=torch.Generator().manual_seed(0))
    a[0, 0] = NAN
    b = a.clone()
    b[10:20] += 0.5
    b[250, 7], b[260, 1] = INF, NAN
    save(tmp_path, {"w": a})
    save(tmp_path, {"w": b, "new": torch.tensor([[0.0, NAN]])}, shard_size=10_000)
    found = changes(cli("diff", tmp_path, 0, 1, "--stats", "--json", "--config", TINY))
    finite = b.isfinite()
    assert found["w"]["stats"] == {
        "elements": 30000,
        "changed": 1002,
        "max_abs": pytest.approx(0.5),
        "relative": pytest.approx(math.sqrt(250) / float(a[finite].norm()), rel=1e-5),
        "nan": {"a": 1, "b": 2},
        "inf": {"a": 0, "b": 1},
        "first_new": [250, 7],
    }
    assert found["new"]["stats"]["first_new"] == [0, 1]
    assert "NaN 1 -> 2, inf 0 -> 1, first at [250, 7]" in cli("diff", tmp_path, 0, 1, "--stats").out


def test_stats_are_right_for_every_kind_of_number(cli, tmp_path):
    dtypes = [torch.bool, torch.int8, torch.uint16, torch.bfloat16, torch.float8_e5m2]
    dtypes += [torch.complex64, torch.complex128]

    def objs(last):
        tensors = {str(dtype): torch.tensor([1, 0, last]).to(dtype) for dtype in dtypes}
        array = np.r_[np.ones(9000), last]
        others = {"array": array, "large": torch.tensor(2**60 + last)}
        return tensors | others | {"bytes": bytes(99_999) + bytes([last])}

    save(tmp_path, objs(0))
    save(tmp_path, objs(1))
    found = changes(cli("diff", tmp_path, 0, 1, "--stats", "--json", "--config", TINY))
    assert "stats" not in found.pop("bytes")
    assert len(found) == len(dtypes) + 2
    assert {(c["stats"]["changed"], c["stats"]["max_abs"]) for c in found.values()} == {(1, 1.0)}


def whole():
    return torch.arange(120 * 90.0).view(120, 90)


def save_in_columns(rank, path):
    part = whole()[:, 30 * rank : 30 * rank + 30].clone()
    moved = part.clone()
    moved[119, 29] += rank == 1
    tensors = {"same": part, "moved": moved}
    objs = {k: Sharded(t, shape=(120, 90), offset=(0, 30 * rank)) for k, t in tensors.items()}
    save(path, objs | {"own": PerRank(torch.tensor(rank))})


def test_it_compares_values_whatever_ranks_saved_them(cli, tmp_path):
    save(tmp_path, {"same": whole(), "moved": whole(), "own": PerRank(torch.tensor(0))})
    run_ranks(3, save_in_columns, tmp_path)
    for options in ([], ["--stats"]):
        found = changes(cli("diff", tmp_path, 0, 1, "--json", "--config", TINY, *options))
        assert {key: change["change"] for key, change in found.items()} == {
            "moved": "changed",
            "own/rank 1": "added",
            "own/rank 2": "added",
        }
    assert found["moved"]["stats"]["changed"] == 1


def test_it_keeps_to_the_budget_and_reads_nothing_that_the_checksums_show_equal(
    cli, tmp_path, monkeypatch
):
    for value in (0.0, 1.0):
        save(tmp_path, {"frozen": whole(), "trained": whole() + value})
    targets, make = [], ReadPlan.__init__
    monkeypatch.setattr(ReadPlan, "__init__", lambda f, s, t: (targets.extend(t), make(f, s, t))[1])
    cli("diff", tmp_path, 0, 1, "--stats", "--config", TINY)
    assert {target.name for target in targets} == {"trained/"}
    held = {
        b.untyped_storage().data_ptr(): b.untyped_storage() for t in targets for _, b in t.blocks
    }
    assert sum(storage.nbytes() for storage in held.values()) <= 16 << 10


def test_damage_is_an_error_and_no_difference(cli, run_path):
    flip_bit(run_path / "checkpoint.1" / "model.00000.safetensors")
    assert cli("diff", run_path, 0, 1).is_error(1, "checksum")


def test_it_compares_across_two_runs(cli, tmp_path, s3_store, flags):
    a, b = tmp_path / "a", tmp_path / "b"
    for path, values in ((a, (0, 1)), (b, (2, 3))):
        for value in values:
            save(path, {"x": {"h.1.n": value, "h.10.n": -value, "w": whole()}})
    for sides, expected in [
        ((a, b), (1, 3)),
        ((a, 0, b), (0, 3)),
        ((a, b, 0), (1, 2)),
        ((a, 0, b, 0), (0, 2)),
        ((b / "checkpoint.0", a / "checkpoint.0"), (2, 0)),
    ]:
        (change,) = changes(cli("diff", *sides, "--json", "--key", "x/h.1")).values()
        assert (change["a"]["value"], change["b"]["value"]) == expected
    with CheckpointManager(s3_store.url, **s3_store.kwargs) as manager:
        manager.save({"x": {"w": whole() + 1}})
    text = cli("diff", a, s3_store.url, *flags(s3_store, "--other-option"), "--stats").out
    assert f"{a}/checkpoint.1 -> {s3_store.url}/checkpoint.0" in text
    assert text.endswith("1 changed, 0 added, 2 removed, 0 the same\n")
    for wrong in ((a, 0), (a, 0, 1, 1), (a, b, a), (a, 0, 1, b)):
        assert cli("diff", *wrong).is_error(2, "RUN A B")
