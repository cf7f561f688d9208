"""The table of handlers."""

import io

import pytest
import torch

from ckptmgr import PerRank, UnsupportedFormatError
from ckptmgr.format import tree
from ckptmgr.state import handler
from ckptmgr.state.handlers.arrays import decode_data, encode_data
from tests.state.memory import Memory


def test_a_new_kind_of_value_needs_one_class_and_one_row(monkeypatch):
    monkeypatch.setitem(tree.GRAMMAR, "buffer", tree.GRAMMAR["bytes"])
    monkeypatch.setitem(tree._NESTED, "buffer", [])
    monkeypatch.setattr(tree, "BINARY", tree.BINARY | {"buffer"})
    monkeypatch.setitem(handler.BY_TAG, "buffer", None)
    monkeypatch.setattr(handler, "_BY_PRIORITY", list(handler._BY_PRIORITY))

    class Buffer(io.BytesIO):
        pass

    @handler.register
    class BufferHandler(handler.Handler):
        tags = ("buffer",)

        def claims(self, value):
            return type(value) is Buffer

        def encode(self, encoder, value, path):
            data = torch.tensor(list(value.getvalue()), dtype=torch.uint8).numpy()
            return ["buffer", encode_data(encoder, data, path)]

        def decode(self, decoder, node, path, live):
            data = decode_data(decoder, node[1], path)
            return decoder.once_read(node, lambda: Buffer(data.tobytes()))

    saved = Memory({"x": [Buffer(b"a" * 9000)], "own": PerRank(Buffer(b"b"))})
    assert saved.load()["x"][0].getvalue() == b"a" * 9000
    assert saved.resume({"own": PerRank(None)})["own"].value.getvalue() == b"b"
    assert list(tree.walk(saved.trees[None]["x"])) == [(("0",), "tensor", "x/0")]


def test_a_checkpoint_cannot_hold_the_node_of_on_resize():
    saved = Memory({})
    saved.trees[None] = {"x": [handler.GIVEN, 1]}
    with pytest.raises(UnsupportedFormatError):
        saved.resume({"x": 0})
