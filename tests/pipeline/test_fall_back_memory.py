import gc
import weakref
from pathlib import Path

from ckptmgr import CheckpointManager
from ckptmgr.pipeline.load.read_plan import ReadPlan
from tests.support.training import flip_bit, make_objs, train


def test_a_damaged_checkpoint_leaves_no_tensors_for_the_next_to_sit_beside(tmp_path, monkeypatch):
    manager, objs = CheckpointManager(tmp_path), make_objs(width=20_000)
    paths = [Path(manager.save(train(objs)).path) for _ in range(3)]
    for path in paths[1:]:
        flip_bit(next(path.glob("optimizer*.safetensors")))
    made, alive, init = [], [], ReadPlan.__init__

    def watched(plan, saved, targets):
        alive.append(sum(tensor() is not None for tensor in made))
        made.extend(weakref.ref(t.blocks[0][1]) for t in targets if not t.is_live)
        init(plan, saved, targets)

    monkeypatch.setattr(ReadPlan, "__init__", watched)
    gc.disable()
    try:
        assert manager.resume(make_objs(width=20_000)).number == 0
    finally:
        gc.enable()
    assert made and alive == [0, 0, 0]
