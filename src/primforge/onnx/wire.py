"""Just enough of protobuf's wire format to leave a model's weights where they lie in its file.

Protobuf's own parser would copy each of them once on reading, and once more on every access.
"""

from __future__ import annotations

from collections.abc import Iterator

_GRAPH_OF_MODEL, _INITIALIZER_OF_GRAPH, _RAW_DATA_OF_TENSOR = 7, 5, 9
_VARINT, _DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}


def _read_varint(data: memoryview, at: int) -> tuple[int, int]:
    value = 0
    for count, byte in enumerate(data[at : at + 10]):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, at + count + 1
    raise ValueError("a number has no end")


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _varint(value >> 7)


def _fields(data: memoryview, number: int) -> Iterator[tuple[memoryview, memoryview | None]]:
    """Each field whole, and its contents if it is a delimited one with this number."""
    at = 0
    while at < len(data):
        tag, start = _read_varint(data, at)
        if tag & 7 == _VARINT:
            end = _read_varint(data, start)[1]
        elif tag & 7 == _DELIMITED:
            length, start = _read_varint(data, start)
            end = start + length
        elif tag & 7 in _FIXED_BYTES:
            end = start + _FIXED_BYTES[tag & 7]
        else:
            raise ValueError("a field is of no known kind")
        if end > len(data):
            raise ValueError(f"a field lacks its last {end - len(data):,} bytes")
        yield data[at:end], data[start:end] if tag == number << 3 | _DELIMITED else None
        at = end


def _delimited(number: int, parts: list[bytes | memoryview]) -> bytes:
    return b"".join([_varint(number << 3 | _DELIMITED), _varint(sum(map(len, parts))), *parts])


def without_weights(model: memoryview) -> tuple[bytes, list[memoryview | None]]:
    """The model less its initializers' `raw_data`, and that of each initializer in order."""
    weights: list[memoryview | None] = []

    def tensor(data: memoryview) -> bytes:
        fields = list(_fields(data, _RAW_DATA_OF_TENSOR))
        weights.append(next((raw for _, raw in reversed(fields) if raw is not None), None))
        return _delimited(_INITIALIZER_OF_GRAPH, [whole for whole, raw in fields if raw is None])

    def graph(data: memoryview) -> bytes:
        fields = _fields(data, _INITIALIZER_OF_GRAPH)
        parts = [whole if found is None else tensor(found) for whole, found in fields]
        return _delimited(_GRAPH_OF_MODEL, parts)

    fields = _fields(model, _GRAPH_OF_MODEL)
    return b"".join([whole if found is None else graph(found) for whole, found in fields]), weights
