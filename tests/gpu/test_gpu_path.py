import re

import torch

from tests.gpu import ranks, runner
from tests.gpu.devices import REAL, needs_devices
from tests.gpu.scenarios import SCENARIOS
from tests.support.processes import run_process, run_ranks
from tests.support.training import assert_same

pytestmark = needs_devices

A_WAIT = re.compile(r"(?<!def )\b(synchronize|wait_stream|wait_event|wait_for_pinned)\(")


def test_each_scenario_holds_and_one_fails_without_any_one_wait(tmp_path, subtests):
    """One test, so that parallel workers do not each start the process."""
    failures, caught = run_process(runner.run, tmp_path)
    for name in SCENARIOS:
        with subtests.test(name):
            assert failures[name] is None, failures[name]
    if REAL or any(failures.values()):
        return
    assert not [site for site, name in caught.items() if name is None], "nothing needs these waits"
    in_source = {
        f"{path.relative_to(runner.ROOT)}:{number}"
        for package in runner.PACKAGES
        for path in package.rglob("*.py")
        for number, line in enumerate(path.read_text().splitlines(), 1)
        if A_WAIT.search(line)
    }
    assert in_source and not in_source.difference(*caught), "no scenario reaches these waits"


def test_two_ranks_resume_fsdp2_exactly_and_so_does_one(tmp_path):
    # NCCL refuses two ranks on one device.
    backend = "nccl" if REAL and torch.cuda.device_count() > 1 else "gloo"
    rows = run_ranks(2, ranks.save_and_resume, tmp_path, backend=backend)
    whole = [torch.cat(parts) for parts in zip(*rows, strict=True)]
    assert_same(run_process(ranks.resume_alone, tmp_path), whole)
