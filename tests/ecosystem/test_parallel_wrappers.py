"""The wrappers of the DCP tutorial on many layouts, against an unbroken run and against DCP."""

import pytest

from tests.support.against_dcp import compare_cases
from tests.support.parallel import Layout, assert_resumes
from tests.support.processes import run_ranks

STAGES, TENSOR = Layout(pp=2, dp=2), Layout(dp=2, inner=2, tp=True)
EXPERTS, ALL = Layout(dp=2, inner=2, ep=True), Layout(pp=2, inner=2, tp=True, ep=True)


@pytest.mark.parametrize(
    ("saved", "resumed", "flat"),
    [
        (STAGES, [STAGES, EXPERTS], False),
        (TENSOR, [TENSOR, ALL], True),
        (EXPERTS, [EXPERTS, Layout(pp=2)], False),
        (ALL, [ALL, Layout(dp=3)], True),
        (Layout(), [Layout(pp=2)], False),
    ],
    ids=["stages", "tensor", "experts", "all", "one"],
)
def test_a_job_goes_on_as_if_unbroken_on_any_layout(tmp_path, saved, resumed, flat):
    assert_resumes(tmp_path, saved, resumed, flat)


def test_many_random_cases_agree_with_dcp(tmp_path):
    outcomes = run_ranks(2, compare_cases, tmp_path, range(12, 112))[0]
    assert outcomes.keys() == {"both resume", "both raise", "the wrapper raises"}
