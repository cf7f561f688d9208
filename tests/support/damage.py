"""Ways to spoil a checkpoint's records: as bytes, and as JSON that is then sealed again."""

import base64
import copy
import json

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from xxhash import xxh3_128_hexdigest

from ckptmgr.format.files import block_sums

ODD_VALUES = [
    *(
        None,
        True,
        False,
        0,
        1,
        2,
        3,
        -1,
        0.5,
        1e308,
        4096,
        2**31,
        2**40,
        2**62,
        2**63,
        -(2**63),
        10**40,
    ),
    *("", "x", "..", "../x", "/x", "a\0b", "a" * 300, "index.json", "manifest.json", "files/"),
    *("float32", "bool", "complex128", "int4", "nan", "AAAA", "0001-01-01T00:00:00+23:59"),
    *([], [[]], [0], [-1], [2**40], [2**31, 2**31], [0, 2**62], [1] * 65, {}, {"": {}}),
]


def quickly(examples):
    """Settings for a seeded property test that may use fixtures."""
    return settings(
        derandomize=True,
        database=None,
        deadline=None,
        max_examples=examples,
        suppress_health_check=list(HealthCheck),
    )


def record_of(name, data):
    """The JSON of a file's record."""
    sums = base64.b64encode(block_sums(data)).decode()
    return {"name": name, "size": len(data), "sums": sums, "block": 1 << 16}


def dumps(document):
    return json.dumps(document, separators=(",", ":")).encode()


def sealed(fields):
    """A manifest with the right checksum, from its fields or from their JSON."""
    if isinstance(fields, dict):
        fields = dumps({name: value for name, value in fields.items() if name != "checksum"})
    return b'{"checksum":"%s",%s' % (xxh3_128_hexdigest(fields[1:]).encode(), fields[1:])


def with_index(manifest_bytes, index_bytes):
    """The manifest, sealed again to vouch for another index."""
    return sealed({**json.loads(manifest_bytes), "index": record_of("index.json", index_bytes)})


def _replicated(node):
    keys = node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ()
    for key in keys:
        yield node, key
        yield from _replicated(node[key])


def mutate_json(document, random):
    """A copy in which a value or two were replaced, nudged, dropped, doubled or mixed up."""
    document = copy.deepcopy(document)
    for _ in range(random.choice([1, 1, 1, 2])):
        replicated = list(_replicated(document))
        parent, key = random.choice(replicated)
        old = parent[key]
        how = random.choice(["odd", "odd", "alike", "alike", "nudge", "drop", "double"])
        if how == "drop":
            del parent[key]
        elif how == "double" and isinstance(parent, list):
            parent.insert(key, copy.deepcopy(old))
        elif how == "nudge" and type(old) is int:
            parent[key] = random.choice([old + 1, old - 1, old * 2, old + 4, -old])
        elif how == "odd":
            parent[key] = copy.deepcopy(random.choice(ODD_VALUES))
        else:
            values = [*(node[at] for node, at in replicated), *ODD_VALUES]
            parent[key] = copy.deepcopy(random.choice([v for v in values if type(v) is type(old)]))
    return document


def mutated_json(document):
    return st.randoms(use_true_random=True).map(lambda random: mutate_json(document, random))


@st.composite
def mutated_bytes(draw, data):
    """`data` with a stretch of it cut out, replaced or put in."""
    start = draw(st.integers(0, len(data)))
    stop = start + draw(st.sampled_from([0, 1, 2, 9, len(data)]))
    inserted = draw(
        st.binary(max_size=3) | st.sampled_from([b"9" * 30, b"[", b'"', b"-", b"\\ud800"])
    )
    return draw(st.just(data[:start] + inserted + data[stop:]).filter(data.__ne__))
