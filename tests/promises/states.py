"""The stored states, one folder for each release that recorded one.

redis.json, store.sqlite3   the same seed data in each store
export.jsonl.gz             `rewarm store export` of that Redis
answers/STORE.json          the API's responses when the state was recorded
host/                       a worker's data, its ledger, a snapshot store and an agent's data
"""

import contextlib
import json
import shutil
import sqlite3
import time
from pathlib import Path

from google.protobuf import json_format

FOLDER = Path(__file__).with_name("states")
# The oldest comes first.
ALL = sorted(FOLDER.iterdir(), key=lambda state: [int(part) for part in state.name.split(".")])
NEWEST = ALL[-1]
# host/ was recorded at this path, in a mount namespace, and its records refer to it.
HOST = Path("/run/example")
BOOT_ID = "00000000-0000-0000-0000-000000000000"
# This encoding turns any bytes into text, and leaves ASCII readable.
_BYTES = "latin-1"


def as_dict(message):
    return json_format.MessageToDict(message, preserving_proto_field_name=True)


def call(client, method, fields):
    """Call the client's method, with the request and the response as JSON objects."""
    request = json_format.ParseDict(fields, getattr(type(client), method).request())
    return as_dict(getattr(client, method)(request))


def write_json(path, value):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(value, indent=1, sort_keys=True) + "\n")


def dump_redis(client):
    def decoded(pairs):
        return {key.decode(): value.decode(_BYTES) for key, value in pairs.items()}

    readers = {
        "hash": lambda key: decoded(client.hgetall(key)),
        "zset": lambda key: {
            member.decode(): score
            for member, score in client.zscan_iter(key, score_cast_func=_parse_score)
        },
        "stream": lambda key: {
            entry_id.decode(): decoded(entry) for entry_id, entry in client.xrange(key)
        },
    }
    kinds = {key.decode(): client.type(key).decode() for key in client.scan_iter()}
    return {key: {kind: readers[kind](key)} for key, kind in kinds.items()}


def load_redis(state, client):
    def encoded(pairs):
        return {key: value.encode(_BYTES) for key, value in pairs.items()}

    for key, stored in json.loads((state / "redis.json").read_text()).items():
        match stored:
            case {"hash": pairs}:
                client.hset(key, mapping=encoded(pairs))
            case {"zset": scores}:
                client.zadd(key, scores)
            case {"stream": entries}:
                for entry_id, entry in entries.items():
                    client.xadd(key, encoded(entry), id=entry_id)
        if key.endswith(":leases"):
            client.zadd(key, {name: round(_deadline(name) * 1e6) for name in stored["zset"]})


def load_sqlite(state, data_dir):
    data_dir.mkdir(parents=True)
    path = shutil.copy(state / "store.sqlite3", data_dir)
    with contextlib.closing(sqlite3.connect(path)) as db, db:
        db.create_function("deadline", 1, _deadline)
        db.execute("UPDATE leases SET deadline = deadline(key)")
    return Path(path)


def _deadline(key):
    """Return a fresh deadline for a lease, since the recorded one has passed."""
    return time.time() + (0 if key == "leader" else 3600)


def _parse_score(score):
    return int(float(score))
