import json
import signal
import subprocess
import sys
import time

import pytest

from ckptmgr.config import read_config
from ckptmgr_aio import AioHandle
from ckptmgr_aio.bench.cli import main
from ckptmgr_aio.bench.measure import Result
from ckptmgr_aio.bench.tune import best

COMMAND = [sys.executable, "-m", "ckptmgr_aio"]


def test_the_table_has_a_row_for_each_size_and_operation(tmp_path, capsys):
    assert main([str(tmp_path), "--size", "64K,100000", "--loops", "2"]) == 0
    rows = [line.split()[:2] for line in capsys.readouterr().out.splitlines()[1:]]
    assert rows == [[op, size] for size in ("64KiB", "100000") for op in ("write", "read")]
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("flags", "existed"), [([], True), (["--new-file"], False)])
def test_loops_write_the_same_file_or_a_new_one(tmp_path, monkeypatch, flags, existed):
    seen, pwrite = [], AioHandle.pwrite

    def watching(self, buffer, path, **options):
        seen.append(bool(list(tmp_path.glob("*/*"))))
        return pwrite(self, buffer, path, **options)

    monkeypatch.setattr(AioHandle, "pwrite", watching)
    assert main([str(tmp_path), "--write", "--size", "4K", "--loops", "2", *flags]) == 0
    assert seen[1:] == [existed] * 2


def test_several_processes_report_one_rate_as_json(tmp_path):
    folders = [tmp_path / "a", tmp_path / "b"]
    for folder in folders:
        folder.mkdir()
    command = [*COMMAND, *folders, "--read", "--size", "256K", "--json"]
    report = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
    (result,) = report["results"]
    assert (report["plan"]["processes"], result["operation"]) == (2, "read")
    assert 0 < result["slowest"] <= result["gb_per_s"] <= result["fastest"]
    assert sorted(tmp_path.rglob("*")) == folders


def test_tune_prints_a_block_that_the_manager_reads(tmp_path, capsys):
    arguments = ["--tune", "--read", "--size", "64K", "--loops", "1", "--queue-depth", "3"]
    assert main([str(tmp_path), *arguments]) == 0
    table, block = capsys.readouterr().out.split("\n\n")
    assert "256KiB" in table and "16MiB" in table
    assert read_config(json.loads(block)).aio.queue_depth == 3


def test_the_best_settings_take_the_least_time_overall():
    rates = {"lopsided": (100, 1), "even": (3, 3)}
    results = [
        Result("read", 1, {"engine": name}, True, rate, rate, rate)
        for name in rates
        for rate in rates[name]
    ]
    assert best(results) == {"engine": "even"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing"], "missing is not a folder"),
        (["--block-size", "1000"], "multiple of 4096"),
        (["--device", "cpu,cpu", "--processes", "1"], "--processes 2"),
        (["--device", "cuda:99"], "cannot use the device 'cuda:99'"),
    ],
)
def test_a_mistake_gets_one_line_and_leaves_no_file(
    tmp_path, capsys, monkeypatch, arguments, message
):
    monkeypatch.chdir(tmp_path)
    assert main([*arguments, "--size", "4K"]) == 1
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_sigterm_leaves_no_file(tmp_path):
    command = [*COMMAND, tmp_path, "--size", "64K", "--loops", "1000000", "--processes", "2"]
    with subprocess.Popen(command) as process:
        try:
            while len(list(tmp_path.glob("*/*"))) < 2 and process.poll() is None:
                time.sleep(0.02)
        finally:
            process.terminate()
    assert process.returncode == 128 + signal.SIGTERM
    assert not list(tmp_path.iterdir())
