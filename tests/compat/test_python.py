"""The private names of Python's standard library that ckptmgr uses."""

import subprocess
import sys

SCRIPT = """
import threading
from ckptmgr._compat.python import before_threads_end
from concurrent.futures import ThreadPoolExecutor
{}
before_threads_end(lambda: print({}))
"""


def output_of(script):
    return subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout


def test_an_exit_hook_can_still_use_a_thread_pool():
    script = SCRIPT.format("", "ThreadPoolExecutor().submit(str, 'ran').result()")
    assert output_of(script) == "ran\n", "threading._register_atexit has moved or changed"


def test_without_register_atexit_the_hook_still_runs():
    assert output_of(SCRIPT.format("del threading._register_atexit", "'ran'")) == "ran\n"
