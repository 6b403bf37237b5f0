"""From JSON to the records of the allow-list."""

from typing import TypeVar

import msgspec

T = TypeVar("T")


def decode_json(body: bytes | str | msgspec.Raw, kind: type[T]) -> T:
    """To Kubernetes a null is an absent field. They are rare, so only a failure pays for looking."""
    try:
        return msgspec.json.decode(body, type=kind)
    except msgspec.ValidationError:
        return msgspec.convert(without_nulls(msgspec.json.decode(body)), kind, strict=False)


def without_nulls(value: object) -> object:
    if isinstance(value, dict):
        return {key: without_nulls(inner) for key, inner in value.items() if inner is not None}
    return list(map(without_nulls, value)) if isinstance(value, list) else value
