"""OmegaConf's configs."""

import pytest

from ckptmgr import UnsupportedTypeError
from tests.state.memory import Memory

OmegaConf = pytest.importorskip("omegaconf").OmegaConf


@pytest.fixture
def calls():
    calls = []
    OmegaConf.register_new_resolver("note", lambda *args: calls.append(args) or "a\\${lr}")
    yield calls
    OmegaConf.clear_resolver("note")


def test_references_stay_live_and_resolver_calls_become_their_results(calls):
    config = OmegaConf.create({"lr": 1, "peak": "${lr}", "tag": ["${note:}"], "later": "???"})
    OmegaConf.set_struct(config, True)
    saved = Memory({"config": config})
    calls.clear()
    loaded = saved.resume({"config": config})["config"]
    loaded.lr = 2
    assert (loaded.peak, loaded.tag[0], calls) == (2, "a\\${lr}", [])
    assert OmegaConf.is_struct(loaded) and OmegaConf.is_missing(loaded, "later")


def test_a_part_of_a_config_keeps_the_values_of_keys_outside_it():
    config = OmegaConf.create({"lr": 1, "part": {"lr": 2, "outer": "${lr}", "inner": "${.lr}"}})
    loaded = Memory({"part": config.part}).load()["part"]
    assert OmegaConf.to_container(loaded) == {"lr": 2, "outer": 1, "inner": "${.lr}"}


@pytest.mark.parametrize("text", ["${note:}", "a${${name}:1}", "\\\\${note:'}'}", "${a.${note:}}"])
def test_a_resolver_call_in_a_checkpoint_stays_text(calls, text):
    saved = Memory({})
    content = ["dict", {"name": "note", "x": ["tuple", [text]]}]
    saved.trees[None] = {"config": ["omegaconf", content, False, False]}
    assert (saved.load()["config"].x[0], calls) == (text, [])


def test_a_resolver_that_fails_is_named():
    with pytest.raises(UnsupportedTypeError, match=r"'config/a/b'.*absent"):
        Memory({"config": OmegaConf.create({"a": {"b": "${absent:1}"}})})
