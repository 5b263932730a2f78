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


def pager(listing, **fields):
    kind, pool, namespace = listing
    return Pager(kind(pool=pool, **fields), namespace)


def start_key(listing, token):
    return pager(listing, page_token=token).after


@given(st.sets(keys, max_size=8), st.data())
def test_pages_of_any_sizes_give_each_entry_once(names, data):
    entries, seen, token = SortedDict({name: pb.Worker(worker_id=name) for name in names}), [], ""
    while token or not seen:
        size = data.draw(st.integers(1, 4))
        page, token = pager(WORKERS, page_size=size, page_token=token).take_sorted(entries)
        seen.append([worker.worker_id for worker in page])
    assert [name for page in seen for name in page] == sorted(names)


@given(keys, lists, lists)
def test_a_token_works_only_for_the_list_that_issued_it(key, issuer, user):
    after = outcome(InvalidArgument, start_key, user, pager(issuer).encode_token(key))
    assert after == (key if user == issuer else None)


@given(keys, st.data())
def test_a_mistyped_token_is_refused(key, data):
    token = pager(WORKERS).encode_token(key)
    given_token = data.draw(mistyped(st.just(token)) | st.text(min_size=1))
    assert outcome(InvalidArgument, start_key, WORKERS, given_token) == (
        key if given_token == token else None
    )
