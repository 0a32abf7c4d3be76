import json

import orjson
import pytest
from hypothesis import given
from hypothesis import strategies as st

from llm_server.protocol.errors import ApiError
from llm_server.protocol.json_body import MAX_DEPTH, parse_object
from llm_server.protocol.sse import EventTooLargeError, SseParser, data_event
from llm_server.protocol.stops import StopMatcher

LINE = st.text("a:é🙂\u2028\u2029\x85 ", max_size=8)
SMALL = st.text("ab#é", max_size=24)
JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**63), 2**63) | st.text('a"\\[]{},u\n', max_size=6),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.text('k"[\\'), inner),
)


def split(whole, cuts):
    edges = [0, *sorted(cut % (len(whole) + 1) for cut in cuts), len(whole)]
    return [whole[start:end] for start, end in zip(edges, edges[1:], strict=False)]  # noqa: RUF007


@given(
    st.lists(st.lists(LINE, min_size=1, max_size=3)),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.lists(st.integers(0, 999)),
)
def test_events_do_not_depend_on_how_the_bytes_were_split(sent, newline, cuts):
    wire = "".join(
        newline.join([": note", "event: x", *(f"data: {line}" for line in lines), "", ""])
        for lines in sent
    ).encode()
    wire += b"data: unfinished"
    for pieces in ([wire], split(wire, cuts), split(wire, range(len(wire)))):
        parser = SseParser()
        received = [data.decode() for piece in pieces for data in parser.feed(piece)]
        assert received == ["\n".join(lines) for lines in sent]


@given(st.text("a\n\r\u2028\u2029\x85🙂"))
def test_an_event_is_one_line_however_a_client_splits_lines(text):
    line, blank = data_event({"text": text}).decode().splitlines()
    assert (json.loads(line[6:]), blank) == ({"text": text}, "")


@pytest.mark.parametrize("piece", [b"x" * 60, b"data: " + b"x" * 60 + b"\n"])
def test_an_endless_event_is_bounded(piece):
    parser = SseParser(100)
    parser.feed(piece)
    with pytest.raises(EventTooLargeError):
        parser.feed(piece)


@given(
    SMALL,
    st.lists(st.text("ab#é", min_size=1, max_size=4), max_size=7),
    st.booleans(),
    st.lists(st.integers(0, 99)),
)
def test_text_ends_at_the_first_stop_however_it_was_split(text, stops, keep, cuts):
    expected = (text, None)
    for end in range(len(text) + 1):
        if reached := [stop for stop in stops if text[:end].endswith(stop)]:
            stop = max(reached, key=len)
            expected = (text[: end if keep else end - len(stop)], stop)
            break
    matcher, sent, stop, fed = StopMatcher(stops, keep), "", None, ""
    for piece in split(text, cuts):
        safe, stop = matcher.feed(piece)
        sent, fed = sent + safe, fed + piece
        if stop:
            break
        held = fed[len(sent) :]
        assert not held or any(one.startswith(held) for one in stops)
    assert (sent + matcher.flush(), stop) == expected


@given(JSON, st.integers(MAX_DEPTH - 6, MAX_DEPTH + 2))
def test_depth_is_judged_exactly_whatever_strings_hold(value, wrappers):
    def depth(node):
        inner = node.values() if isinstance(node, dict) else node
        return 1 + max(map(depth, inner), default=0) if isinstance(node, dict | list) else 0

    for _ in range(wrappers):
        value = {"a": value}
    if depth(value) <= MAX_DEPTH:
        assert parse_object(orjson.dumps(value)) == value
    else:
        with pytest.raises(ApiError, match="nested deeper"):
            parse_object(orjson.dumps(value))


@given(st.lists(st.sampled_from(["\ud83d", "\ude42", "\\", "ud83d", "a"]), max_size=8))
def test_only_lone_surrogates_are_repaired(parts):
    text = "".join(parts)
    expected = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    assert parse_object(json.dumps({"text": text}).encode()) == {"text": expected}
