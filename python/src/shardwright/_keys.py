"""From a key to its shard."""

from binascii import crc32, crc_hqx

from ._errors import Error

_SLOTS = 16384


def shard_of_key(key: str | bytes, shards: int) -> int:
    """The shard of `key` in a map of that many shards. Text is encoded in UTF-8.

    If the key has text between a "{" and the next "}", only that counts.
    """
    data = key.encode() if isinstance(key, str) else key
    start = data.find(b"{") + 1
    if start and (end := data.find(b"}", start)) > start:
        data = data[start:end]
    if shards <= _SLOTS:
        return crc_hqx(data, 0) % _SLOTS * shards // _SLOTS
    return crc32(data) * shards >> 32


def as_name(key: str | bytes) -> str:
    """In a named map, a key is the name of its shard."""
    return key if isinstance(key, str) else key.decode(errors="replace")


def not_a_number(shard: str) -> Error:
    """For a shard's name where the map has only numbers."""
    problem = f"this map's shards have numbers, and {shard[:60]!r} is a name"
    return Error("invalid", problem, "pass the number, as an int")
