"""A run with dropout and a shuffling loader goes on exactly, from wherever it was saved."""

import pytest
import torch
from torch import nn
from torch.utils.data import (
    BatchSampler,
    DistributedSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import RandomSampler, StatefulDistributedSampler

from ckptmgr import CheckpointManager, PerRank, RNGState

pytestmark = pytest.mark.filterwarnings("ignore:.*(worker processes|multi-threaded|set_vital)")

DATA = torch.arange(12.0).view(6, 2)


class Around:
    """Hides a loader, as a trainer's state object does."""

    def __init__(self, loader):
        self.state_dict, self.load_state_dict = loader.state_dict, loader.load_state_dict


def run(
    seed, visit, resume=lambda objs: None, generator=False, wrap=PerRank, sampler=None, **options
):
    """Three epochs of three batches. `visit` is called at each place where a script might save."""
    torch.manual_seed(seed)
    own = torch.Generator().manual_seed(seed) if generator else None
    sampler = sampler and sampler(DATA, num_replicas=1, rank=0)
    loader = StatefulDataLoader(DATA, 2, not sampler, sampler, generator=own, **options)
    model = nn.Sequential(nn.Linear(2, 8), nn.Dropout(), nn.Linear(8, 1))
    optimizer = torch.optim.AdamW(model.parameters())
    progress = {"epoch": 0, "losses": []}
    objs = {
        "rng": RNGState(),
        "loader": wrap(loader),
        "model": model,
        "optimizer": optimizer,
        "progress": progress,
    }
    resume(objs)
    visit("start", objs)
    if not progress["losses"]:
        torch.rand(1)  # as a first evaluation might, between a first save and the first epoch
    while progress["epoch"] < 3:
        if sampler:
            sampler.set_epoch(progress["epoch"])
        for batch in loader:
            optimizer.zero_grad()
            loss = model(batch).pow(2).mean()
            loss.backward()
            optimizer.step()
            progress["losses"].append(loss.item())
            visit(f"step {len(progress['losses'])}", objs)
        progress["epoch"] += 1
        visit(f"epoch {progress['epoch']}", objs)
    return progress["losses"]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"generator": True},
        {"wrap": Around},
        {"sampler": DistributedSampler},
        {"sampler": StatefulDistributedSampler},
        {"sampler": StatefulDistributedSampler, "num_workers": 2},
        {"num_workers": 2},
        {"num_workers": 2, "generator": True},
        {"num_workers": 2, "persistent_workers": True},
    ],
    ids=lambda options: "-".join(f"{k}={getattr(v, '__name__', v)}" for k, v in options.items()),
)
def test_the_losses_equal_an_unbroken_runs_and_saving_changes_none(manager, options):
    places = ["step 1", "step 3", "epoch 1", "step 5"] + ["start"] * ("wrap" not in options)
    numbers = {}

    def save(place, objs):
        if place in places:
            numbers[place] = manager.save(objs).number

    def ignore(place, objs):
        pass

    unbroken = run(0, ignore, **options)
    assert len(set(unbroken)) == 9
    assert run(0, save, **options) == unbroken
    resumed = {
        place: run(1, ignore, lambda objs, n=numbers[place]: manager.resume(objs, n), **options)
        for place in places
    }
    assert [place for place in places if resumed[place] != unbroken] == []


@pytest.mark.parametrize("sampler", [None, StatefulDistributedSampler])
@pytest.mark.parametrize("place", ["step 4", "epoch 1"])
def test_a_save_right_after_a_resume_holds_the_same_position(manager, sampler, place):
    def save_at(wanted):
        return lambda place, objs: place == wanted and manager.save(objs)

    unbroken = run(0, save_at(place), sampler=sampler)
    assert run(1, save_at("start"), manager.resume, sampler=sampler) == unbroken
    assert run(2, save_at(None), manager.resume, sampler=sampler) == unbroken


@pytest.mark.parametrize(
    "options",
    [
        lambda own: {"sampler": WeightedRandomSampler([1] * 20, 20, generator=own)},
        lambda own: {"sampler": SubsetRandomSampler(range(20), own), "batch_size": 2},
        lambda own: {
            "batch_sampler": BatchSampler(RandomSampler(range(20), generator=own), 2, True)
        },
    ],
    ids=["weighted", "subset", "hidden"],
)
def test_a_sampler_without_a_state_is_exact_between_epochs_and_warns_within_one(
    memory_store, caplog, options
):
    def build():
        return StatefulDataLoader(range(20), **options(torch.Generator().manual_seed(0)))

    def epoch(loader):
        return [batch.tolist() for batch in loader]

    with CheckpointManager(memory_store.url) as manager:
        loader = build()
        assert epoch(loader) != epoch(loader)
        manager.save({"loader": loader})
        manager.resume({"loader": (resumed := build())})
        assert epoch(resumed) == epoch(loader)
        assert "keeps no state" not in caplog.text
        next(iter(loader))
        manager.save({"loader": loader})
        manager.save({"loader": loader})
        manager.resume({"loader": build()})
    assert caplog.text.count("its sampler keeps no state") == 2
