"""Strategies for nearly valid input, which reaches deeper into a parser than random bytes do."""

import copy
import string

from hypothesis import strategies as st

_FIRST = string.ascii_letters + string.digits
ids = st.builds(str.__add__, st.sampled_from(_FIRST), st.text(_FIRST + "._-", max_size=12))
blanks = st.text(" \t\r\n", max_size=2)
_typos = st.sampled_from([*" \t\n\0:/@?#,.=&%[]-+0²٣é", "", "%00", "://"]) | st.text(max_size=2)
_values = st.sampled_from(
    [None, True, 0, -1, 2, 1.5, 2**70, float("nan"), "", "x", "-1", "../x", "\ud800", [], {}]
) | st.sampled_from([str(2**63 - 1), [None], [[]], [{}], ["x"], {"x": 1}, {"x": None}])


@st.composite
def mistyped(draw, texts):
    """Draw a text, and add, drop or replace a character or two."""
    text = draw(texts)
    for _ in range(draw(st.integers(1, 2))):
        at = draw(st.integers(0, len(text)))
        text = text[:at] + draw(_typos) + text[at + draw(st.integers(0, 1)) :]
    return text


@st.composite
def tampered(draw, document):
    """Copy a JSON document, and drop or replace one value at any depth."""
    document = copy.deepcopy(document)
    parent, key = draw(st.sampled_from(list(_slots(document))))
    if draw(st.booleans()):
        parent[key] = draw(_values)
    else:
        del parent[key]
    return document


def _slots(value):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from _slots(value[key])


def outcome(errors, parse, *args):
    """Return the parser's result, or None if it raises one of `errors`. Others propagate."""
    try:
        return parse(*args)
    except errors:
        return None
