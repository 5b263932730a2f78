"""The stored states, one folder for each release that recorded one.

redis.json, store.sqlite3   the same scene in each store
export.jsonl.gz             `rewarm store export` of that Redis
answers/STORE.json          what the API answered then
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
# Where host/ was as it was recorded, in a mount namespace. Its records name that folder.
HOST = Path("/run/example")
BOOT_ID = "00000000-0000-0000-0000-000000000000"
# Bytes as text, with ASCII left readable.
_BYTES = "latin-1"


def every():
    """The oldest first."""
    return sorted(FOLDER.iterdir(), key=lambda each: [int(n) for n in each.name.split(".")])


def as_dict(message):
    return json_format.MessageToDict(message, preserving_proto_field_name=True)


def ask(client, call, fields):
    request = json_format.ParseDict(fields, getattr(type(client), call).request())
    return as_dict(getattr(client, call)(request))


def write_json(path, value):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(value, indent=1, sort_keys=True) + "\n")


def dump_redis(client):
    def texts(pairs):
        return {key.decode(): value.decode(_BYTES) for key, value in pairs.items()}

    readers = {
        "hash": lambda key: texts(client.hgetall(key)),
        "zset": lambda key: {
            m.decode(): s for m, s in client.zscan_iter(key, score_cast_func=_int)
        },
        "stream": lambda key: {at.decode(): texts(entry) for at, entry in client.xrange(key)},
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
                for at, entry in entries.items():
                    client.xadd(key, encoded(entry), id=at)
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
    """All that is changed in a state, since it would otherwise lapse as it ages."""
    return time.time() + (0 if key == "leader" else 3600)


def _int(score):
    return int(float(score))
