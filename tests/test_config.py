import dataclasses
import json
import logging
import pickle
from datetime import timedelta

import pytest

from ckptmgr.config import MIB, AioConfig, CheckpointConfig, WriterConfig, read_config
from ckptmgr.errors import ConfigError
from ckptmgr_aio import AioHandle

DEEPSPEED = {
    "train_batch_size": 32,
    "optimizer": {"type": "Adam", "params": {"lr": float("nan")}},
    "activation_checkpointing": {"cpu_checkpointing": True},
    "a_key_of_next_year": "https://example.com/a,}#b",
    "checkpoint": {
        "tag_validation": "Fail",
        "checkpoint_serialization": False,
        "writer": {"type": "PYTHON", "io_buffer_size": 64e6, "data_parallel": "Socket"},
    },
    "aio": {"block_size": 1048576, "single_submit": True, "use_gds": False},
}
EXPECTED = CheckpointConfig(
    tag_validation="fail",
    checkpoint_serialization=False,
    writer=WriterConfig(type="python", io_buffer_size=64_000_000, data_parallel="socket"),
    aio=AioConfig(block_size=MIB, single_submit=True),
)
TEXT = json.dumps(DEEPSPEED, indent=2)


def test_a_whole_deepspeed_config_and_its_blocks_alone_read_the_same():
    assert CheckpointConfig.read(DEEPSPEED) == EXPECTED
    assert read_config({**DEEPSPEED["checkpoint"], "aio": DEEPSPEED["aio"]}) == EXPECTED


@pytest.mark.parametrize(
    "data",
    [
        TEXT.encode(),
        TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        ('// it\'s "ours"\n' + TEXT.replace("false\n", "false, # off\n/* end */")).encode(),
    ],
    ids=["plain", "BOM and CRLF", "UTF-16", "comments and a trailing comma"],
)
def test_a_file_is_read_however_it_was_saved(tmp_path, data):
    (tmp_path / "ds.json").write_bytes(data)
    assert read_config(tmp_path / "ds.json") == read_config(str(tmp_path / "ds.json")) == EXPECTED


@pytest.mark.parametrize(
    "source",
    [
        None,
        {},
        {"checkpoint": None, "aio": None},
        {"checkpoint": {"writer": None, "memory_budget": None}, "aio": {"use_gds": None}},
        {"writer": dict.fromkeys(vars(WriterConfig()))},
        {"train_batch_size": 8, "dump_state": True},
        {"tensorboard": {"enabled": True}},
    ],
)
def test_null_and_absent_mean_the_default(source):
    assert read_config(source) == CheckpointConfig()


def test_our_own_keys_are_read_at_the_top_and_in_the_block():
    config = read_config({"memory_budget": "2GiB", "checkpoint": {"incremental": "False"}})
    assert (config.memory_budget, config.incremental) == (2 << 30, False)


def test_values_built_directly_take_their_true_form():
    config = CheckpointConfig(
        writer={"io_buffer_size": "64MiB", "io_multiplier": 2.0, "decoupled": 1},
        shard_size=1e6,
        claim_timeout=timedelta(minutes=2),
    )
    values = (*dataclasses.astuple(config.writer)[1:6], config.shard_size, config.claim_timeout)
    assert repr(values) == repr((64 * MIB, True, 2, False, True, 1_000_000, 120.0))


def test_a_config_is_frozen_and_survives_pickle_and_json():
    with pytest.raises(dataclasses.FrozenInstanceError):
        EXPECTED.incremental = False
    assert hash(pickle.loads(pickle.dumps(EXPECTED))) == hash(EXPECTED)
    assert read_config(json.loads(json.dumps(dataclasses.asdict(EXPECTED)))) == EXPECTED


def test_the_aio_defaults_are_the_handles():
    assert AioHandle(**dataclasses.asdict(AioConfig())).knobs == AioHandle().knobs


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ({"writer": {"type": "fsat"}}, "writer.type is 'fsat'.*fast, python, mock.*mean 'fast'"),
        ({"tag_validation": 3}, "tag_validation is 3.*warn, ignore, fail"),
        ({"writer": {"decoupled": "ture"}}, "writer.decoupled.*true, false.*mean 'true'"),
        ({"writer": {"io_buffer_size": 64}}, "io_buffer_size is 64.*counts bytes"),
        ({"writer": {"io_buffer_size": "64 megs"}}, "io_buffer_size.*such as"),
        ({"writer": {"io_multiplier": 1.5}}, "io_multiplier.*whole number"),
        ({"writer": "fast"}, "writer is 'fast'.*block"),
        ({"checkpoint": True}, "checkpoint is True.*block"),
        ({"aio": {"block_size": 1e6}}, "aio.block_size.*multiple of 4096.*999424"),
        ({"aio": {"queue_depth": True}}, "aio.queue_depth"),
        ({"aio": {"use_gds": "True"}}, "use_gds.*not supported"),
        ({"memory_budget": -1}, "memory_budget"),
        ({"claim_timeout": 1e12}, "claim_timeout .*at most"),
        ({"request_timeout": float("nan")}, "request_timeout"),
        ({"claim_timeout": 0}, "claim_timeout.*above 0"),
        ({"writer": {"io_bufer_size": 1}}, "mean 'writer.io_buffer_size'.*show_statistics"),
        ({"checkpoint": {"writter": {}}}, "'writter'; did you mean 'writer'"),
        ({"checkpoint": {"decoupled": True}}, "mean 'writer.decoupled'"),
        ({"io_buffer_size": 4096}, "mean 'writer.io_buffer_size'"),
        ({"budget": 1}, "unknown key 'budget'.*memory_budget"),
        ({**DEEPSPEED, "incremantal": False}, "mean 'incremental'"),
        ({"fp16": {}, "Checkpoints": {}}, "mean 'checkpoint'"),
        ({"incremental": True, "checkpoint": {"incremental": False}}, "incremental is set both"),
        ({1: 2}, "unknown key '1'"),
        (7, "not int"),
    ],
)
def test_a_mistake_is_named_with_its_fix(source, message):
    with pytest.raises(ConfigError, match=message):
        read_config(source)


def test_building_and_replacing_are_checked_too():
    with pytest.raises(ConfigError, match=r"aio\.engine"):
        AioConfig(engine="uring")
    with pytest.raises(ConfigError, match="max_requests"):
        dataclasses.replace(EXPECTED, max_requests=0)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (None, "No such file"),
        (b"", "line 1"),
        (b'/* a\nb */ {\n"aio": nope}', "line 3, column 8"),
        (b"[]", "one JSON object"),
        (b'{"a": "\xe9"}', "UTF-8"),
        (b'{"incremental": true, "incremental": false}', "given twice"),
        (b'{"aio": {"depth": 1}}', "aio.queue_depth"),
    ],
)
def test_a_bad_file_is_named(tmp_path, data, message):
    if data is not None:
        (tmp_path / "bad.json").write_bytes(data)
    with pytest.raises(ConfigError, match=f"bad.json: .*{message}"):
        read_config(tmp_path / "bad.json")


def test_keys_that_only_deepspeed_uses_are_passed_over_with_a_log_line(caplog):
    block = {"load_universal": True, "use_node_local_storage": True, "parallel_write": {}}
    with caplog.at_level(logging.INFO, "ckptmgr.config"):
        assert read_config({"checkpoint": block, "aio": {"thread_count": 1}}) == CheckpointConfig()
    assert all(key in caplog.text for key in [*block, "aio.thread_count"])
