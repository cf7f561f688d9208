import base64
import json
import math
from datetime import datetime, timezone

import pytest
from hypothesis import given

from ckptmgr.errors import CorruptCheckpointError, UnsupportedFormatError
from ckptmgr.format.checkpoint import checkpoint_of
from ckptmgr.format.manifest import MAX_MANIFEST, decode_manifest
from tests.support.damage import dumps, mutated_bytes, mutated_json, quickly, sealed
from tests.support.fake import build_checkpoint
from tests.support.transfers import flipped

CHECKPOINT = build_checkpoint(
    step=7,
    metrics={"loss": 0.5, "bad": math.nan, "worst": -math.inf},
    metadata={"note": ["é", {"format": 1}]},
    created=datetime(2026, 1, 2, tzinfo=timezone.utc),
    id="0123456789abcdef" * 2,
)
DATA = CHECKPOINT.manifest_bytes
FIELDS = json.loads(DATA)


def nested(depth):
    return b"[" * depth + b"]" * depth


def test_a_manifest_comes_back_with_its_odd_metrics():
    assert decode_manifest(DATA, "c") == CHECKPOINT.manifest
    metrics = checkpoint_of(decode_manifest(sealed(FIELDS), "c"), 0, "c").metrics
    assert (math.isnan(metrics["bad"]), metrics["worst"]) == (True, -math.inf)


def test_every_flipped_bit_and_every_truncation_is_damage():
    spoilt = [flipped(DATA, at, bit) for at in range(len(DATA)) for bit in range(8)]
    for data in [*spoilt, *(DATA[:size] for size in range(len(DATA)))]:
        with pytest.raises(CorruptCheckpointError, match=r"c/manifest\.json"):
            decode_manifest(data, "c")


@pytest.mark.parametrize(
    "data", [sealed({**FIELDS, "format": 3}), sealed({"format": 3}), b'{"format": 3, "new": []}']
)
def test_a_newer_format_is_no_damage(data):
    with pytest.raises(UnsupportedFormatError, match=r"format 3.*Upgrade"):
        decode_manifest(data, "c")


def test_an_unknown_field_is_passed_over():
    assert decode_manifest(sealed({**FIELDS, "later": [1]}), "c") == CHECKPOINT.manifest


HUGE_INDEX = {"size": 1 << 31, "block": 1 << 23, "sums": base64.b64encode(bytes(4096)).decode()}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": 0}, "does not exist"),
        ({"id": "../" + "a" * 29}, r"\$\.id"),
        ({"id": "a" * 32 + "\n"}, r"\$\.id"),
        ({"world_size": 0}, "world_size"),
        ({"world_size": 1 << 40}, "world_size"),
        ({"nbytes": -1}, "nbytes"),
        ({"nbytes": 10**400}, "nbytes|out of range"),
        ({"created": "2026-01-02T00:00:00"}, "created"),
        ({"created": "0001-01-01T00:00:00+23:59"}, "time"),
        ({"created": "9999-12-31T23:59:59-23:59"}, "time"),
        ({"index": {**FIELDS["index"], "name": "../index.json"}}, "leads outside"),
        ({"index": {**FIELDS["index"], **HUGE_INDEX}}, "past the limit"),
        ({"metadata": {"x": "y" * MAX_MANIFEST}}, "larger than the limit"),
    ],
)
def test_a_sealed_manifest_with_an_impossible_field_is_refused(change, message):
    with pytest.raises(CorruptCheckpointError, match=message):
        decode_manifest(sealed({**FIELDS, **change}), "c")


def test_nesting_past_the_limit_is_refused():
    data = dumps({**FIELDS, "metadata": {"x": "here"}}).replace(b'"here"', nested(100_000))
    with pytest.raises(CorruptCheckpointError, match="nested too deeply"):
        decode_manifest(sealed(data), "c")


@quickly(300)
@given(mutated_bytes(DATA))
def test_no_changed_manifest_passes(data):
    with pytest.raises((CorruptCheckpointError, UnsupportedFormatError)):
        decode_manifest(data, "c")


@quickly(400)
@given((mutated_json(FIELDS) | mutated_bytes(b"{" + DATA[47:])).map(sealed))
def test_a_resealed_manifest_is_refused_or_usable(data):
    try:
        manifest = decode_manifest(data, "c")
    except (CorruptCheckpointError, UnsupportedFormatError):
        return
    checkpoint = checkpoint_of(manifest, 0, "c")
    assert checkpoint.created.astimezone(timezone.utc) == checkpoint.created.astimezone()
    assert float(checkpoint.nbytes) >= 0
    assert checkpoint.id.isalnum()


def test_the_checksum_must_come_first_or_it_would_not_cover_the_rest():
    with pytest.raises(CorruptCheckpointError, match="fails its checksum"):
        decode_manifest(b" " + DATA, "c")
