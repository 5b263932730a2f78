"""Conversion between protobuf's time types and seconds."""

from google.protobuf.duration_pb2 import Duration
from google.protobuf.timestamp_pb2 import Timestamp


def duration(length: float) -> Duration:
    whole, nanos = divmod(round(length * 1e9), 10**9)
    return Duration(seconds=whole, nanos=nanos)


def timestamp(since_epoch: float) -> Timestamp:
    set_timestamp(value := Timestamp(), since_epoch)
    return value


def set_timestamp(value: Timestamp, since_epoch: float) -> None:
    value.seconds, micros = divmod(round(since_epoch * 1e6), 10**6)
    value.nanos = micros * 1000


def seconds(value: Duration | Timestamp) -> float:
    return value.seconds + value.nanos / 1e9
