"""`make soak`: three long, seeded tests that no acknowledged checkpoint is lost.

`kills.py` sends SIGKILL at random moments, on a disk and in a bucket. The model test mixes the
steps of `steps.py`: `job.py` is the process that takes them, `disks.py` reads what they left, and
`model.py` knows what the promises allow. `nodes.py` kills and wipes a node-local run's nodes.
"""


class SoakError(AssertionError):
    """A promise was broken."""


def require(condition, complaint):
    if not condition:
        raise SoakError(complaint)
