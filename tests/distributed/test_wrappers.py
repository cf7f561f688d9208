"""The wrappers that people write for DCP, on real ranks. tests/ecosystem has many more cases."""

from tests.support.against_dcp import compare_cases
from tests.support.parallel import Layout, assert_resumes
from tests.support.processes import run_ranks


def test_pipeline_stages_resume_under_tensor_and_expert_parallelism(tmp_path):
    assert_resumes(tmp_path, Layout(pp=2), [Layout(inner=2, tp=True, ep=True)])


def test_what_dcp_resumes_we_resume_alike_and_what_it_misses_we_miss(tmp_path):
    outcomes = run_ranks(2, compare_cases, tmp_path, range(12))[0]
    assert outcomes["both resume"] >= 3
    assert outcomes["both raise"] >= 2
