"""What Accelerate prepares and what Fabric sets up, against an unbroken run."""

import random
from importlib.util import find_spec
from itertools import product

import pytest
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, WeightedRandomSampler
from torchdata.stateful_dataloader import StatefulDataLoader

from ckptmgr import CheckpointManager, RNGState, StateMismatchError, UnsupportedTypeError
from tests.support.training import assert_same

if not all(map(find_spec, ("accelerate", "lightning"))):
    pytest.skip("needs Accelerate and Lightning", allow_module_level=True)

pytestmark = pytest.mark.filterwarnings("ignore:.*(set_vital|worker processes|use of fork)")

EPOCHS = 3


class Noisy(Dataset):
    """Draws from the global generators for each sample, as augmentations do."""

    def __init__(self, size=10):
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return index + torch.rand(()).item() / 2 + random.random() / 2


class Stream(IterableDataset):
    def __iter__(self):
        yield from torch.randperm(10).tolist()


class Buckets:
    """A batch sampler that draws as soon as it is asked for an iterator."""

    def __len__(self):
        return 4

    def __iter__(self):
        return iter(random.sample([[0, 1], [2, 3, 4], [5], [6, 7]], 4))


def seeded():
    return torch.Generator().manual_seed(torch.initial_seed())


def shuffled(data=None, cls=DataLoader, **options):
    return cls(Noisy() if data is None else data, 3, shuffle=True, **options)


#: By name, a loader's maker and Accelerate's options for it.
LOADERS = {
    "shuffled": (shuffled, {}),
    "seedable": (shuffled, {"use_seedable_sampler": True}),
    "generator": (lambda: shuffled(generator=seeded()), {}),
    "stateful": (lambda: shuffled(cls=StatefulDataLoader), {}),
    "weighted": (lambda: DataLoader(Noisy(), 2, sampler=WeightedRandomSampler([1] * 10, 8)), {}),
    "buckets": (lambda: DataLoader(Noisy(), batch_sampler=Buckets()), {}),
    "stream": (lambda: DataLoader(Stream(), 3), {"dispatch_batches": False}),
}
WITH_WORKERS = {
    "workers": (lambda: shuffled(range(26), num_workers=1, generator=seeded()), {}),
    "persistent": (lambda: shuffled(range(26), num_workers=1, persistent_workers=True), {}),
}


def prepare(*values, **options):
    from accelerate import Accelerator, DataLoaderConfiguration

    config = DataLoaderConfiguration(**{"use_stateful_dataloader": True} | options)
    return Accelerator(cpu=True, dataloader_config=config).prepare(*values)


def by_accelerate(name):
    make, options = (LOADERS | WITH_WORKERS)[name]
    return lambda: prepare(make(), **options)


def job(build, seed, manager=None, number=None, again=None):
    """The batches of all epochs, and how many had come at each save. It saves everywhere.

    With `again`, another manager, it saves only there and only at once, and goes on from that.
    """
    torch.manual_seed(seed)
    random.seed(seed)
    objs, seen, marks = {"loader": build(), "rng": RNGState(), "epoch": 0}, [], []

    def save():
        if manager and not again:
            marks.append((manager.save(objs).number, len(seen)))

    if manager:
        manager.resume(objs, number)
    if again:
        again.save(objs)
        again.resume(objs := objs | {"loader": build()})
    save()
    while objs["epoch"] < EPOCHS:
        for batch in objs["loader"]:
            seen.append((objs["epoch"], batch.tolist(), torch.rand(()).item()))
            save()
        objs["epoch"] += 1
        save()
    return seen, marks


def assert_exact(path, build, points=slice(None)):
    with CheckpointManager(path) as manager, CheckpointManager(f"{path}-again", keep=1) as again:
        unbroken, marks = job(build, 0, manager)
        for number, done in marks[points]:
            assert job(build, 1, manager, number, again)[0] == unbroken[done:], (path, number)
    return unbroken


@pytest.mark.parametrize("name", LOADERS)
def test_accelerates_loader_resumes_exactly_from_anywhere(memory_store, name):
    unbroken = assert_exact(memory_store.url, by_accelerate(name), slice(11))
    if name not in ("stateful", "buckets"):  # These draw within `prepare`, and so draw again.
        assert unbroken == job(by_accelerate(name), 0)[0], "ckptmgr changed the random numbers"


@pytest.mark.parametrize("name", WITH_WORKERS)
def test_accelerates_loader_with_workers_resumes_exactly(memory_store, name):
    assert_exact(memory_store.url, by_accelerate(name), slice(1, 14, 3))


def test_a_dispatching_loader_of_one_process_resumes_within_and_between_epochs(memory_store):
    assert_exact(memory_store.url, lambda: prepare(DataLoader(Stream(), 3)), slice(1, 9, 2))


def test_a_save_refuses_what_it_cannot_resume_and_says_what_to_set(tmp_path):
    manager = CheckpointManager(tmp_path)
    with pytest.raises(UnsupportedTypeError, match="use_stateful_dataloader=True"):
        manager.save({"loader": prepare(shuffled(), use_stateful_dataloader=False)})
    next(iter(loader := prepare(shuffled())))
    with pytest.raises(UnsupportedTypeError, match=r"use_seedable_sampler=True.*manager.resume"):
        manager.save({"loader": loader})
    assert manager.latest() is None


def test_a_seedable_sampler_needs_no_resume_before_the_loop(tmp_path):
    def build(seed):
        torch.manual_seed(seed)
        return prepare(shuffled(range(10)), use_seedable_sampler=True)

    list(loader := build(0))
    next(batches := iter(loader))
    CheckpointManager(tmp_path).save({"loader": loader})
    CheckpointManager(tmp_path).resume({"loader": (resumed := build(1))})
    assert_same([*resumed, *resumed], [*batches, *loader])


def test_a_loader_that_would_give_another_order_is_refused(tmp_path):
    manager = CheckpointManager(tmp_path)
    manager.resume(objs := {"loader": prepare(shuffled())})
    next(iter(objs["loader"]))
    manager.save(objs)
    with pytest.raises(StateMismatchError, match="does not give again"):
        manager.resume({"loader": prepare(shuffled(Noisy(50)))})
    with pytest.raises(StateMismatchError, match="Prepare the target in the same way"):
        manager.resume({"loader": shuffled(cls=StatefulDataLoader)})


def test_a_state_without_the_order_resumes_with_a_warning(tmp_path, caplog):
    next(iter(loader := prepare(shuffled())))
    CheckpointManager(tmp_path).save({"loader": loader.state_dict()})
    CheckpointManager(tmp_path).resume({"loader": (resumed := prepare(shuffled()))})
    assert len(list(resumed)) == 3 and "lacks the order" in caplog.text


def set_up(*values):
    from lightning.fabric import Fabric

    fabric = Fabric(accelerator="cpu")
    return fabric.setup_dataloaders(*values) if len(values) == 1 else fabric.setup(*values)


def by_fabric(name):
    from lightning.fabric.utilities.distributed import DistributedSamplerWrapper
    from torch.utils.data import DistributedSampler

    def sampler():  # Those that Fabric puts in on several processes.
        if name == "distributed":
            return DistributedSampler(Noisy(), 2, 1)
        inner = shuffled(cls=StatefulDataLoader).sampler
        return DistributedSamplerWrapper(inner, 2, 1, shuffle=False) if name == "wrapped" else inner

    return lambda: set_up(StatefulDataLoader(Noisy(), 2, sampler=sampler()))


@pytest.mark.parametrize("name", ["shuffled", "distributed", "wrapped"])
def test_fabrics_loader_resumes_exactly_from_anywhere(memory_store, name):
    assert_exact(memory_store.url, by_fabric(name), slice(9))


def test_fabrics_loader_resumes_bare_and_a_plain_one_is_refused(tmp_path):
    manager = CheckpointManager(tmp_path)
    with pytest.raises(UnsupportedTypeError, match="StatefulDataLoader"):
        manager.save({"loader": set_up(shuffled())})
    for wrap_saved, wrap_resumed in [(set_up, lambda x: x), (lambda x: x, set_up)]:
        next(batches := iter(saved := wrap_saved(shuffled(range(10), StatefulDataLoader))))
        manager.save({"loader": saved})
        manager.resume({"loader": (live := wrap_resumed(shuffled(range(10), StatefulDataLoader)))})
        assert_same([*live, *live], [*batches, *saved])


def training(kind, seed):
    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4))
    optimizer = torch.optim.AdamW(model.parameters(), 0.1)
    values = model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 2)
    if kind == "accelerate":
        values = prepare(*values)
    elif kind == "fabric":
        values = *set_up(model, optimizer), values[2]
    return dict(zip(("model", "optimizer", "scheduler"), values, strict=True))


def train(objs, steps):
    for _ in range(steps):
        objs["optimizer"].zero_grad()
        objs["model"](torch.arange(9.0).view(3, 3).sin()).pow(3).sum().backward()
        objs["optimizer"].step()
        objs["scheduler"].step()
    return dict(objs["model"].state_dict())


def test_models_optimizers_and_schedulers_resume_wrapped_or_bare(tmp_path):
    manager, expected = CheckpointManager(tmp_path), train(training("bare", 0), 6)
    for saved, resumed in product(["bare", "accelerate", "fabric"], repeat=2):
        train(objs := training(saved, 0), 3)
        manager.save(objs)
        manager.resume(objs := training(resumed, 1))
        assert_same(train(objs, 3), expected)


def test_fabrics_loader_is_refused_within_an_epoch_whose_order_is_lost(tmp_path):
    from lightning.fabric import Fabric

    weighted = StatefulDataLoader(Noisy(), 2, sampler=WeightedRandomSampler([1] * 10, 8))
    next(iter(loader := Fabric(accelerator="cpu").setup_dataloaders(weighted)))
    with pytest.raises(UnsupportedTypeError, match="save between epochs"):
        CheckpointManager(tmp_path).save({"loader": loader})
