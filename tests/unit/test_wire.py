"""The commands' JSON, against the standard library's."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rota.client import wire

values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=10,
)


@settings(derandomize=True, max_examples=100, deadline=None)
@given(values)
def test_it_reads_and_writes_what_json_does(value):
    assert json.loads(wire.dumps(value)) == value
    assert b"\n" not in wire.dumps(value)
    assert wire.loads(json.dumps(value).encode() + b"\n") == value


def test_text_that_is_not_utf8_is_mended_and_bytes_are_refused():
    assert json.loads(wire.dumps(["a\udcffb"])) == ["a\ufffdb"]
    with pytest.raises(TypeError, match="bytes"):
        wire.dumps([b"a"])
