import errno
import json
import os
import pty
import re
import shlex
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
import torch

from ckptmgr import CheckpointManager, ConfigError, StorageError, __version__
from ckptmgr.cli import app, options
from ckptmgr.storage.run.run import Run

COMMAND = [sys.executable, "-m", "ckptmgr"]
NASTY = "[bold red]a[/x]\x1b[2J\x9b\x07\u202e:smile:\nb"
SPELLED = r"[bold red]a[/x]\x1b[2J\x9b\x07\u202e:smile:\nb"


def examples():
    """Each command line in the help and in the manual."""
    texts = [command.__doc__ for command in (app._top, *app._COMMANDS.values())]
    texts.append((Path(__file__).parents[2] / "docs" / "cli.md").read_text())
    lines = re.findall(r"^\s*(?:\$ )?ckptmgr ([a-z][^|#\n]*)", "\n".join(texts), re.MULTILINE)
    return [shlex.split(line) for line in lines]


def test_every_example_parses():
    program = app._program()
    for name, *args in examples():
        program.commands[name].make_context(name, args)
    assert {args[0] for args in examples()} == set(app._COMMANDS)


def test_help_has_examples_and_fits_80_columns(cli, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    for args in ([], *([name, "--help"] for name in app._COMMANDS)):
        result = cli(*args)
        assert result.status == 0 and "Examples:" in result.out
        assert max(map(len, result.out.splitlines())) <= 80
    assert cli("--version").out == f"ckptmgr {__version__}\n"


def test_the_shell_completes_commands():
    env = {"_CKPTMGR_COMPLETE": "complete_bash", "COMP_WORDS": "ckptmgr pr", "COMP_CWORD": "1"}
    done = subprocess.run(COMMAND, env=os.environ | env, capture_output=True, text=True)
    assert done.stdout.split() == ["prune"]


@pytest.mark.parametrize(
    "line",
    [
        "nope",
        "ls",
        "ls run --nope",
        "show run x",
        "rm run -- -1",
        "ls run --prefix a/b",
        "ls run --backend nope",
        "ls run --config none.json",
        'ls run --config {\\"nope\\":1}',
        "ls run -o @none.json",
        "ls ''",
    ],
)
def test_wrong_usage_is_one_line_and_status_2(cli, line, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = cli(*shlex.split(line))
    assert result.is_error(2) and not result.out


def test_a_store_that_fails_is_one_line_and_status_1(cli, flags, s3_store, monkeypatch):
    assert cli("ls", "s3://no-such-bucket/run", *flags(s3_store)).is_error(1, "no-such-bucket")

    def fail(run):
        raise StorageError(errno.EPIPE, "The socket broke")

    monkeypatch.setattr(Run, "survey", fail)
    assert cli("ls", s3_store.url, *flags(s3_store)).err == "error: The socket broke\n"


def test_storage_options_are_json_or_text_and_nest(tmp_path):
    (tmp_path / "o.json").write_text('{"a": {"file": 1, "b": 0}}')
    given = [f"@{tmp_path}/o.json", "a.b=true", 'a.c={"d": [1]}', 'n="12"', "t=x=y", "i=Infinity"]
    assert options.storage_options(given, None, ["a.c.e=2", "empty="]) == {
        "a": {"file": 1, "b": True, "c": {"d": [1], "e": 2}},
        "n": "12",
        "t": "x=y",
        "i": "Infinity",
        "empty": "",
    }
    for bad in ("hunter2", "=hunter2", "a..b=hunter2", "token={hunter2"):
        with pytest.raises(ConfigError) as caught:
            options.storage_options([bad])
        assert "hunter2" not in str(caught.value)


def test_text_from_a_checkpoint_is_never_markup_or_an_escape(cli, tmp_path, monkeypatch):
    run = tmp_path / "\x1b[31m[bold]"
    with CheckpointManager(run) as manager:
        for at in range(2):
            objs = {NASTY: {NASTY: NASTY * (at + 1), "w": torch.ones(1)}, "x": {"\ud800": at}}
            manager.save(objs, metrics={NASTY: at}, metadata={NASTY: NASTY * at})
    calls = [["ls"], ["show"], ["diff", 0, 1], ["prune", "--keep-last", 1]]
    calls += [["export", tmp_path / "a.safetensors", "--key", NASTY], ["show", "--key", "y"]]
    for name, *rest in calls:
        result = cli(name, run, *rest)
        assert SPELLED in result.out + result.err, result
        assert (result.out + result.err).replace("\n", "").isprintable()
    result = cli("ls", run, "--json")
    assert result.out.isascii() and result.json[1]["metadata"] == {NASTY: NASTY}

    def buggy(run):
        raise RuntimeError(NASTY)

    monkeypatch.setattr(Run, "survey", buggy)
    bug = cli("ls", run)
    assert bug.status == 1 and "Traceback" in bug.err and "\x1b" not in bug.err


def test_the_light_commands_never_import_torch(run_path, tmp_path):
    run = str(run_path)
    lines = [["latest", run], ["show", run], ["verify", run, "--all"], ["pin", run, "0"]]
    lines += [["unpin", run, "0"], ["cp", run, str(tmp_path / "copy")], ["rm", run, "0", "-y"]]
    lines += [["prune", run, "--keep-last", "1", "--verify", "-y"], ["gc", run, "-y"], ["cache"]]
    script = f"""
import json, sys
from ckptmgr.cli.app import run
statuses = [run(["ls", {run!r}])]
after_ls = sorted(sys.modules)
statuses += [run(line) for line in {lines!r}]
print(json.dumps([statuses, after_ls, sorted(sys.modules)]), file=sys.stderr)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True)
    statuses, after_ls, after_all = json.loads(done.stderr)
    assert set(statuses) == {0}
    assert not {"torch", "numpy"} & set(after_all)
    assert not {"fsspec", "asyncio", "tenacity", "tqdm", "ckptmgr_aio", "pydantic"} & set(after_ls)


@pytest.mark.parametrize("args", [["ls"], ["ls", "--json"], ["latest"]])
def test_a_closed_pipe_ends_it_quietly(run_path, args):
    reading, writing = os.pipe()
    os.close(reading)
    done = subprocess.run([*COMMAND, *args, run_path], stdout=writing, stderr=subprocess.PIPE)
    os.close(writing)
    assert (done.returncode, done.stderr) == (141, b"")


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_on_a_terminal_the_table_fits_and_a_signal_at_the_prompt_removes_nothing(tmp_path, stop):
    with CheckpointManager(tmp_path) as manager:
        manager.save({"x": 1}, metrics={f"metric_{at}": at for at in range(20)})
    ours, theirs = pty.openpty()
    env = os.environ | {"COLUMNS": "80", "TERM": "xterm"}
    # A shell starts a background job with SIGINT ignored, and children inherit that.
    script = "import signal, ckptmgr.cli; signal.signal(2, signal.default_int_handler)"
    command = [sys.executable, "-c", f"{script}; ckptmgr.cli.main()", "rm", tmp_path, "0"]
    with subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs, env=env) as child:
        os.close(theirs)
        seen = b""
        while b"[y/N]" not in seen:
            seen += os.read(ours, 4096)
        child.send_signal(stop)
        with suppress(OSError):
            while data := os.read(ours, 4096):
                seen += data
    os.close(ours)
    text = re.sub(r"\x1b\[[0-9;]*m", "", seen.decode())
    table = text[: text.index("Remove 1")].splitlines()
    assert len(table) == 2 and max(map(len, table)) <= 80 and table[-1].endswith("=4 +15 more")
    assert child.returncode == 128 + stop and "Traceback" not in text
    assert (tmp_path / "checkpoint.0" / "manifest.json").exists()
