"""A real engine in `objs`. One group of processes runs many cases, as DeepSpeed imports slowly."""

import logging.handlers
import re
import traceback
from dataclasses import replace
from functools import partial

import pytest
import torch
from safetensors.torch import load_file

import ckptmgr
from ckptmgr import CheckpointManager, PerRank, StateMismatchError, UnsupportedTypeError
from tests.ecosystem.environments import ROOT
from tests.ecosystem.with_deepspeed.engines import (
    Net,
    Setup,
    assert_same,
    link_accessors,
    make_engine,
    micro_step,
    progress_of,
    start,
    train,
    weights_of,
    whole_state,
)
from tests.support.processes import run_ranks
from tests.support.wrappers import CopyingWrapper, Wrapper

SMALL_GROUPS = {"sub_group_size": 20, "stage3_param_persistence_threshold": 10}
SETUPS = {
    **{
        f"stage {stage} in {precision}": Setup(stage, precision)
        for stage in range(4)
        for precision in ("fp32", "bf16", "fp16")
    },
    "float32 gradients": Setup(1, "bf16", config={"data_types": {"grad_accum_dtype": "fp32"}}),
    "round robin": Setup(2, "bf16", {"round_robin_gradients": True}),
    "alignment": Setup(2, "bf16", {"parameter_alignment": True}),
    "sub-groups": Setup(3, "bf16", SMALL_GROUPS),
    "accumulation": Setup(2, accumulation=2),
    "SGD": Setup(2, optimizer=partial(torch.optim.SGD, lr=0.1, momentum=0.9)),
    "Adagrad": Setup(1, optimizer=torch.optim.Adagrad),
    "NAdam": Setup(3, "fp32", SMALL_GROUPS, optimizer=torch.optim.NAdam),
    "autocast": Setup(2, config={"torch_autocast": {"enabled": True, "dtype": "float16"}}),
}


def resumes_exactly(setup, folder):
    unbroken = make_engine(setup, seed=0)
    with CheckpointManager(folder) as manager:
        manager.save({"model": unbroken})
        first = train(unbroken, 3)
        manager.save_async({"model": unbroken})
        rest, weights = train(unbroken, 3), weights_of(unbroken)
        manager.wait()
        assert unbroken.skipped_steps or setup.precision != "fp16"
        early, late = manager.list()
        manager.resume({"model": (resumed := make_engine(setup, seed=1))})
        assert train(resumed, 3) == rest
        assert_same(weights_of(resumed), weights)
        assert progress_of(resumed) == progress_of(unbroken)
        # Back in an engine that has trained, whose state is filled in place, or dropped.
        for checkpoint, losses in [(late, rest), (early, first)]:
            manager.resume({"model": resumed}, checkpoint.number)
            assert train(resumed, 2) == losses[:2]


def weights_alone_reach_the_copies(stage, folder):
    torch.manual_seed(3)
    setup, bare = Setup(stage), Net()
    with CheckpointManager(folder) as manager:
        manager.save({"model": bare})
        expected = train(make_engine(setup, seed=0, model=bare), 3)
        manager.resume({"model": (engine := make_engine(setup, seed=1))})
    assert train(engine, 3) == expected


def an_engine_saved_as_a_module_resumes(folder):
    """Beside its optimizer, which is how an engine without ZeRO was saved in format 1."""
    saved, resumed = (make_engine(Setup(0), seed) for seed in range(2))
    train(saved, 2)
    as_module = torch.nn.ModuleDict({"module": saved.module})
    with CheckpointManager(folder) as manager:
        manager.save({"model": as_module, "adam": saved.optimizer, "lr": saved.lr_scheduler})
        manager.resume({"model": resumed, "adam": resumed.optimizer, "lr": resumed.lr_scheduler})
    resumed.global_steps = 2
    assert train(resumed, 3) == train(saved, 3)


def is_refused(words, make, folder):
    with CheckpointManager(folder) as manager:
        with pytest.raises(UnsupportedTypeError, match=words):
            manager.save({"model": make()})
        assert not manager.list()


def accumulating(sets_boundary=False):
    engine = make_engine(Setup(2, accumulation=1 if sets_boundary else 2), seed=0)
    if sets_boundary:
        engine.set_gradient_accumulation_boundary(False)
    micro_step(engine)
    return engine


def offloading():
    zero, config = {"offload_optimizer": {"device": "cpu"}}, {"zero_force_ds_cpu_optimizer": False}
    return make_engine(Setup(2, zero=zero, config=config), seed=0)


def in_a_pipeline():
    layers = [torch.nn.Linear(2, 2) for _ in range(2)]
    module = start().PipelineModule(layers, num_stages=2, loss_fn=torch.nn.MSELoss())
    return make_engine(Setup(0), seed=0, model=module)


def of_another_version():
    engine = make_engine(Setup(2), seed=0)
    del engine.optimizer.bit16_groups_flat
    return engine


def the_docs_example_runs(folder):
    def run(**names):
        model = torch.nn.Linear(2, 2)
        names |= {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}
        names["ds_config"] = {"train_batch_size": 2, "zero_optimization": {"stage": 2}}
        exec(example.replace('"run"', repr(str(folder))), names)
        return names["engine"].global_steps

    start()
    (example,) = re.findall(r"(?ms)^```py\n(.*?)^```", (ROOT / "docs/deepspeed.md").read_text())
    assert run(next_batch=lambda: torch.ones(1, 2)) == 20
    assert run() == 20  # it resumes at the end, and needs no batch


def mismatches_change_nothing(folder):
    setup = Setup(3, "bf16")
    train(saved := make_engine(setup, seed=0), 2)
    thawed, wider = Net().requires_grad_(), Net()
    wider.hidden.bias = torch.nn.Parameter(torch.zeros(8))
    others = {
        "missing in the checkpoint: 'frozen.weight'": make_engine(setup, 1, thawed),
        "hidden.bias' has the shape": make_engine(setup, 1, wider),
        "another kind of optimizer": make_engine(replace(setup, optimizer=torch.optim.SGD), 1),
    }
    with CheckpointManager(folder) as manager:
        manager.save({"model": saved})
        for words, engine in others.items():
            before = weights_of(engine)
            with pytest.raises(StateMismatchError, match=words):
                manager.resume({"model": engine})
            assert_same(weights_of(engine), before)
        with pytest.raises(UnsupportedTypeError, match="Put the engine itself in objs"):
            manager.resume({"model": saved.module})
    for options in {"on_shape": "overlap"}, {"rename": {"model/module/hidden": None}}:
        with pytest.raises(UnsupportedTypeError, match="do not apply to an engine"):
            ckptmgr.restore(folder, {"model": saved}, **options)
    outer = torch.nn.ModuleDict({"body": Net()})
    ckptmgr.restore(folder, {"model": outer}, rename={"model": None, "model/module": "model/body"})
    assert_same(outer.body.state_dict(), {k: v.float() for k, v in weights_of(saved).items()})


def exports_whole_weights(stage, folder):
    train(engine := make_engine(Setup(stage, "bf16"), seed=0), 3)
    link_accessors(engine)
    weights, state = weights_of(engine), whole_state(engine)
    with CheckpointManager(folder) as manager:
        manager.save({"engine": engine, "epoch": 1})
        manager.resume({"engine": (bare := Net())})
    assert_same(bare.state_dict(), {key: value.float() for key, value in weights.items()})
    copies = {key: state.get(f"fp32/{key}", value) for key, value in weights.items()}
    copies["head.weight"] = copies["embed.weight"]
    with CheckpointManager(folder) as manager:
        manager.resume({"engine": (in_fp32 := make_engine(Setup(stage), seed=1))})
    assert_same(weights_of(in_fp32), {key: value.float() for key, value in copies.items()})
    target = folder.with_suffix(f".{engine.global_rank}.safetensors")
    for key, expected in [(None, weights), ("engine", weights), ("engine/fp32", copies)]:
        ckptmgr.export_checkpoint(folder, target, key=key, overwrite=True)
        assert_same(load_file(target), expected)


class Handing(Wrapper):
    """Hands over the engine itself."""

    def state_dict(self):
        return {"engine": self.model}

    def load_state_dict(self, state):
        pass


class Refreshing(CopyingWrapper):
    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.model.optimizer.refresh_fp32_params()


class Gathering(Wrapper):
    def state_dict(self):
        return weights_of(self.model)

    def load_state_dict(self, state):
        with start().zero.GatheredParameters(list(self.model.parameters()), modifier_rank=0):
            self.model.module.load_state_dict(state)


def a_hidden_engine_is_resumed_or_refused(folder):
    def round_trip(name, wrap, setup=SETUPS["stage 2 in bf16"]):
        train(saved := make_engine(setup, seed=0), 2)
        records.flush()
        with CheckpointManager(folder / name) as manager:
            manager.save({"app": wrap(saved)})
            manager.resume({"app": wrap(fresh := make_engine(setup, seed=1))})
        return saved, fresh

    logging.getLogger("ckptmgr").addHandler(records := logging.handlers.BufferingHandler(100))
    saved, fresh = round_trip("handing", Handing)
    assert train(fresh, 2) == train(saved, 2)
    saved, fresh = round_trip("refreshing", Refreshing)
    assert_same(weights_of(fresh), weights_of(saved))
    assert not records.buffer
    for at, wrap in enumerate([Wrapper, torch.nn.Sequential]):
        with pytest.raises(UnsupportedTypeError, match="Put the engine itself in objs"):
            round_trip(f"seen{at}", wrap)
        assert "optimizer is not saved" in records.buffer[0].getMessage()
    unseen = [(CopyingWrapper, 2), (lambda engine: engine.module.state_dict(), 1), (Gathering, 3)]
    for wrap, stage in unseen:
        with pytest.raises(UnsupportedTypeError, match="but not its optimizer's copies"):
            round_trip(f"unseen{stage}", wrap, Setup(stage, "bf16"))


CASES = {
    **{f"resumes {name}": partial(resumes_exactly, setup) for name, setup in SETUPS.items()},
    **{f"weights alone at {n}": partial(weights_alone_reach_the_copies, n) for n in (2, 3)},
    **{f"exports at {stage}": partial(exports_whole_weights, stage) for stage in (2, 3)},
    "saved as a module": an_engine_saved_as_a_module_resumes,
    "hidden": a_hidden_engine_is_resumed_or_refused,
    "mismatches": mismatches_change_nothing,
    "refuses accumulation": partial(is_refused, "middle of a gradient acc", accumulating),
    "refuses a set boundary": partial(is_refused, "middle of", partial(accumulating, True)),
    "refuses offloading": partial(is_refused, "with 'offloading'", offloading),
    "refuses PerRank": partial(is_refused, "PerRank", lambda: PerRank(make_engine(Setup(1), 0))),
    "refuses ZeRO-3's module": partial(
        is_refused, "Put the engine in objs", lambda: make_engine(Setup(3), 0).module
    ),
    "refuses other names": partial(is_refused, "expects.*bit16_groups_flat", of_another_version),
    "docs": the_docs_example_runs,
    "refuses its optimizer": partial(
        is_refused, "Leave it out", lambda: make_engine(Setup(1), 0).optimizer
    ),
    "refuses a pipeline": partial(is_refused, "pipeline parallelism", in_a_pipeline),
}


def run_cases(rank, names, root):
    """Each case's failure, or None. After one the ranks may be out of step, so the rest wait."""
    failures = dict.fromkeys(names, "An earlier case failed.")
    for at, name in enumerate(names):
        try:
            CASES[name](root / f"case{at}")
        except (Exception, pytest.fail.Exception):
            return failures | {name: traceback.format_exc()}
        failures[name] = None
    return failures


@pytest.fixture(scope="module")
def failures(request, tmp_path_factory):
    items = [item for item in request.session.items if item.function is test_on_two_ranks]
    names = [item.callspec.params["case"] for item in items]
    return run_ranks(2, run_cases, names, tmp_path_factory.mktemp("cases"))


@pytest.mark.parametrize("case", CASES)
def test_on_two_ranks(failures, case):
    assert not any(rank[case] for rank in failures), "\n".join(
        rank[case] or "" for rank in failures
    )
