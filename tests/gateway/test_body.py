import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from corral_gateway import limits
from corral_gateway.errors import GatewayError
from corral_gateway.wire.body import encode, read_fields

values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text() | st.text('"\\[]{}'),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.text(), inner, max_size=4),
)


def reread(body):
    return json.loads(encode(read_fields(body)))


@given(st.dictionaries(st.text().map("x{}".format), values), st.booleans())
def test_unknown_fields_pass_unchanged(fields, ascii_only):
    assert reread(json.dumps(fields, ensure_ascii=ascii_only).encode()) == fields


@given(st.binary() | st.text('{}[]":,\\ud83e1 ').map(str.encode))
def test_any_bytes_are_read_or_refused(body):
    try:
        assert isinstance(reread(body), dict)
    except GatewayError as refusal:
        assert refusal.status == 400


@pytest.mark.parametrize(
    ("body", "fields"),
    [
        (b'{"model":"a","Model":"b"}', {"model": "b"}),
        (b'{"MODEL":"a","model":null}', {"model": "a"}),
        (b'{"model":"a","\\u006dodel":"b","model":"c"}', {"model": "c"}),
        ('{"\u017ftream":false,"\u212aeep_alive":1}'.encode(), {"stream": False, "keep_alive": 1}),
        (b'{"options":{"a":1,"b":1},"Options":{"b":2}}', {"options": {"a": 1, "b": 2}}),
        (b'{"model":"a"} {"model":"b"}', {"model": "a"}),
        (b'\xef\xbb\xbf{"prompt":"\xff"}\r\n', {"prompt": "\ufffd"}),
        (b'{"prompt":"\\ud83d \\ud83d\\ude00 \\\\ud83d"}', {"prompt": "\ufffd \U0001f600 \\ud83d"}),
    ],
)
def test_a_body_means_what_it_means_to_go(body, fields):
    assert reread(body) == fields


@given(st.text('"\\[]{}'))
def test_nesting_is_limited_whatever_the_strings_hold(text):
    def nested(depth):
        return b'{"a":%s,"b":%s}' % (json.dumps(text).encode(), b"[" * (depth - 1) + b"]" * (depth - 1))

    assert read_fields(nested(limits.BODY_NESTING))
    with pytest.raises(GatewayError, match="nested deeper"):
        read_fields(nested(limits.BODY_NESTING + 1))


def test_fields_and_containers_are_limited():
    with pytest.raises(GatewayError, match="fields"):
        read_fields(b"{%s}" % b",".join([b'"a":1'] * (limits.BODY_FIELDS + 1)))
    with pytest.raises(GatewayError, match="objects and arrays"):
        read_fields(b'{"a":[%s[]]}' % (b"[]," * limits.BODY_CONTAINERS))
