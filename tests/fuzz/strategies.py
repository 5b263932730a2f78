"""Input that is nearly right, which reaches further into a parser than noise does."""

import copy
import string

from hypothesis import strategies as st

_FIRST = string.ascii_letters + string.digits
ids = st.builds(str.__add__, st.sampled_from(_FIRST), st.text(_FIRST + "._-", max_size=12))
blanks = st.text(" \t\r\n", max_size=2)
_slips = st.sampled_from([*" \t\n\0:/@?#,.=&%[]-+0²٣é", "", "%00", "://"]) | st.text(max_size=2)
_values = st.sampled_from(
    [None, True, 0, -1, 2, 1.5, 2**70, float("nan"), "", "x", "-1", "../x", "\ud800", [], {}]
) | st.sampled_from([str(2**63 - 1), [None], [[]], [{}], ["x"], {"x": 1}, {"x": None}])


@st.composite
def mistyped(draw, texts):
    """With a character or two added, dropped or replaced."""
    text = draw(texts)
    for _ in range(draw(st.integers(1, 2))):
        at = draw(st.integers(0, len(text)))
        text = text[:at] + draw(_slips) + text[at + draw(st.integers(0, 1)) :]
    return text


@st.composite
def tampered(draw, document):
    """A JSON value with one part, at any depth, dropped or replaced."""
    document = copy.deepcopy(document)
    parent, key = draw(st.sampled_from(list(_places(document))))
    if draw(st.booleans()):
        parent[key] = draw(_values)
    else:
        del parent[key]
    return document


def _places(value):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from _places(value[key])


def outcome(errors, parse, *args):
    """What the parser gives, or None if it raises one of its own errors. No other may escape."""
    try:
        return parse(*args)
    except errors:
        return None
