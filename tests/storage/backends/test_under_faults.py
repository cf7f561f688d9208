"""The manager, end to end, through a proxy that makes the stores fail."""

import pytest
import torch

from ckptmgr import CheckpointManager, StorageError
from tests.support.proxy import RANDOM_FAULTS


def state(seed):
    generator = torch.Generator().manual_seed(seed)
    tensors = {f"w{n}": torch.rand(16_000, generator=generator) for n in range(4)}
    return {"model": tensors, "frozen": {"w": torch.arange(300_000)}, "step": seed}


def open_manager(store, **config):
    return CheckpointManager(store.url, keep=2, cache_dir=False, config=config, **store.kwargs)


def test_every_save_and_load_is_right_when_a_tenth_of_requests_fail(cloud_store):
    with (
        cloud_store.behind_proxy(fault_rate=0.1, seed=3) as (store, proxy),
        open_manager(store, request_timeout=0.2, shard_size=64 << 10) as manager,
    ):
        saves = 0
        while saves < 3 or not {request.fault for request in proxy.log} >= set(RANDOM_FAULTS):
            saved = manager.save(state(saves), step=saves)
            objs = state(-1)
            objs["frozen"]["w"].zero_()
            assert manager.resume(objs).id == saved.id
            torch.testing.assert_close(objs, state(saves), rtol=0, atol=0)
            saves += 1
    with open_manager(cloud_store) as manager:
        assert [manager.verify(c).step for c in manager.list()] == [saves - 2, saves - 1]


@pytest.mark.parametrize("fault", ["503", "403"])
def test_a_refusal_during_resume_is_never_an_empty_run_or_a_step_back(proxied, fault):
    store, proxy = proxied
    with open_manager(store, retry_deadline=0.05) as manager:
        for step in (0, 1):
            manager.save({"step": step, "w": torch.full((9,), step)})
        objs = {"step": None, "w": torch.full((9,), -1)}
        for target in ("", "prefix=", "manifest.json", "index.json", "safetensors"):
            proxy.reset()
            proxy.inject(fault, times=None, match=target)
            with pytest.raises(StorageError, match=fault):
                manager.resume(objs)
        proxy.reset()
        proxy.inject("503")
        assert manager.resume(objs).number == objs["step"] == 1


def test_every_request_of_a_run_stays_within_its_prefix(proxied):
    store, proxy = proxied
    with open_manager(store) as manager:
        for step in range(3):
            manager.pin(manager.save(state(step)))
            manager.unpin(step)
        manager.gc()
        inside = f"{store.url.rpartition('/')[2]}/"
        # A batch has its keys in the body, and test_conformance.py checks what it deletes.
        batches = proxy.requests("POST", r"batch|\?delete")
        assert [r.target for r in proxy.log if inside not in r.target and r not in batches] == []
    proxy.reset()
    with open_manager(store) as reader:
        reader.list()
        reader.verify()
        reader.resume(state(0))
    assert {request.method for request in proxy.log} == {"GET"}
