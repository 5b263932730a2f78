from hypothesis import given
from hypothesis import strategies as st
from sortedcontainers import SortedDict

from rewarm import v1 as pb
from rewarm.errors import InvalidArgument
from rewarm_server.api.paging import Pager
from tests.fuzz.strategies import ids, mistyped, outcome

keys = st.builds("/".join, st.lists(ids, min_size=1, max_size=3))
lists = st.tuples(
    st.sampled_from([pb.ListWorkersRequest, pb.ListEventsRequest]),
    st.sampled_from(["", "a", "ab"]),
    st.sampled_from(["default", "tenant"]),
)
WORKERS = pb.ListWorkersRequest, "", "default"


def pager(of, **fields):
    kind, pool, namespace = of
    return Pager(kind(pool=pool, **fields), namespace)


def resumed(of, token):
    return pager(of, page_token=token).after


@given(st.sets(keys, max_size=8), st.data())
def test_pages_of_any_sizes_give_each_entry_once(names, data):
    entries, seen, token = SortedDict({each: pb.Worker(worker_id=each) for each in names}), [], ""
    while token or not seen:
        size = data.draw(st.integers(1, 4))
        page, token = pager(WORKERS, page_size=size, page_token=token).take_sorted(entries)
        seen.append([each.worker_id for each in page])
    assert [name for page in seen for name in page] == sorted(names)


@given(keys, lists, lists)
def test_a_token_works_for_its_own_list_alone(key, issuer, user):
    after = outcome(InvalidArgument, resumed, user, pager(issuer).token(key))
    assert after == (key if user == issuer else None)


@given(keys, st.data())
def test_a_mistyped_token_is_refused(key, data):
    token = pager(WORKERS).token(key)
    given_token = data.draw(mistyped(st.just(token)) | st.text(min_size=1))
    assert outcome(InvalidArgument, resumed, WORKERS, given_token) == (
        key if given_token == token else None
    )
