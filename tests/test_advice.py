"""A store that misreads makes intact checkpoints look damaged, so no error says to delete them."""

import ast
import re

import pytest

from ckptmgr import CheckpointManager, CorruptCheckpointError, register_backend
from ckptmgr.storage.backends.disk import DiskBackend
from tests.support.training import ROOT

# An order at the start of a clause. "Delete it again" answers a caller who asked for the deletion.
ADVICE = re.compile(r"([.;,] |\bor |\band |^)([Dd]elete|[Rr]emove|rm) (it|them|\{\})(?! again)")


class Misreading(DiskBackend):
    def read(self, path, start, stop):
        return super().read(path, start + 1, stop)


def test_a_store_that_misreads_gets_the_advice_to_keep_everything(tmp_path):
    CheckpointManager(tmp_path).save({"x": 1})
    register_backend("misreading", Misreading)
    with pytest.raises(CorruptCheckpointError, match=r"Keep them.*ckptmgr check"):
        CheckpointManager(tmp_path, backend="misreading").resume({"x": 0})
    assert CheckpointManager(tmp_path).load() == {"x": 1}


def texts_in(path):
    """Each string but the docstrings, with "{}" for what an f-string fills in."""
    nodes = list(ast.walk(ast.parse(path.read_text())))
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    for node in nodes:
        if isinstance(node, ast.JoinedStr):
            yield "".join(p.value if isinstance(p, ast.Constant) else "{}" for p in node.values)
        elif isinstance(node, ast.Constant) and node not in docstrings:
            yield str(node.value)


def test_no_message_of_the_library_advises_deleting_a_checkpoint():
    assert ADVICE.search("Restore one from a backup, or delete them to start afresh.")
    texts = [text for path in ROOT.glob("ckptmgr/storage/**/*.py") for text in texts_in(path)]
    texts += [text for path in ROOT.glob("ckptmgr/pipeline/**/*.py") for text in texts_in(path)]
    assert list(filter(ADVICE.search, texts)) == []
