"""The names that every handler is written against."""

from ckptmgr.format.index import Node
from ckptmgr.state.handler import Handler, register
from ckptmgr.state.load.decode import Decoder
from ckptmgr.state.load.plan import RestorePlan
from ckptmgr.state.save.encode import Encoder

__all__ = ["Decoder", "Encoder", "Handler", "Node", "RestorePlan", "register"]
