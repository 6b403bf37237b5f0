"""Check what a plan is asked for. Plain papermill guesses types, so nothing here trusts an annotation."""

import math
from collections.abc import Sequence
from typing import TypedDict, TypeVar

from nodeops.errors import InputError, Refused
from nodeops.model import Record
from nodeops.operations.risks import RISKS
from nodeops.operations.step import Terms
from nodeops.text import some, suggest

T = TypeVar("T")

MOST_NODES = 15_000  # in one group: the most that any provider allows in a whole cluster
PREVIEW_AGAIN = "Run it without `confirm`, `from_size` and `nodes` for a new plan."
Names = str | Sequence[str]
Numbers = int | Sequence[int]


class Options(TypedDict, total=False):
    allow: Names
    drain_timeout: float
    timeout: float


class Pins(Record, frozen=True):
    """What a preview showed. Its command repeats them, and is refused if they no longer hold."""

    nodes: Sequence[str] = ()
    from_size: Sequence[int] = ()

    @classmethod
    def of(cls, nodes: Names, from_size: Numbers) -> "Pins":
        return cls(names_in("nodes", nodes, required=False), numbers_in("from_size", from_size))

    def require_sizes(self, sizes: Sequence[int | None]) -> None:
        if self.from_size and list(self.from_size) != list(sizes):
            now, then = some(map(str, sizes)), some(map(str, self.from_size))
            raise Refused(f"The size is at {now}, not at {then} as it was for the preview", PREVIEW_AGAIN)

    def require_nodes(self, nodes: Sequence[str]) -> None:
        if self.nodes and (odd := set(self.nodes) ^ set(nodes)):
            raise Refused(
                f"The nodes that go are not those of the preview: {some(sorted(odd))}", PREVIEW_AGAIN
            )


def terms_of(options: Options) -> Terms:
    if unknown := sorted(options.keys() - Options.__annotations__.keys()):
        raise InputError(f"There is no option `{unknown[0]}`", suggest(unknown[0], Options.__annotations__))
    allow = names_in("allow", options.get("allow", ()), required=False)
    for risk in allow:
        if risk not in RISKS:
            raise InputError(f"{risk!r} is not a risk that can be allowed", f"Choose from: {some(RISKS)}.")
    usual = Terms()
    waits = options.get("drain_timeout", usual.drain_timeout), options.get("timeout", usual.timeout)
    for wait in waits:
        if type(wait) not in (int, float) or not 0 < wait < math.inf:
            raise InputError(f"A timeout must be a number of seconds above 0, not {wait!r}")
    return Terms(tuple(allow), *waits)


def _listed(value: T | Sequence[T] | None) -> list[T]:
    if value is None:
        return []
    return list(value) if isinstance(value, Sequence) and not isinstance(value, str) else [value]


def names_in(parameter: str, value: Names | None, required: bool = True) -> list[str]:
    given: list[str] = _listed(value)
    if not all(isinstance(name, str) for name in given):
        raise InputError(f"`{parameter}` must be a name or a list of names, not {value!r}")
    names = [name.strip() for text in given for name in text.split(",") if name.strip()]
    if required and not names:
        raise InputError(f"`{parameter}` is required", "`nodeops groups` and `nodeops nodes` list the names.")
    if parameter == "group" and len(set(names)) < len(names):
        raise InputError(f"`group` names a group twice: {some(names)}")
    return list(dict.fromkeys(names))


def one_name(parameter: str, value: str) -> str:
    first, *more = names_in(parameter, value)
    if more:
        raise InputError(f"`{parameter}` takes one name here, not {value!r}")
    return first


def number(parameter: str, value: object, least: int = 0, most: int = MOST_NODES) -> int:
    if value is None:
        raise InputError(f"`{parameter}` is required")
    if type(value) is not int or not least <= value <= most:
        advice = "Sizes are totals, not amounts to add or take away." if "size" in parameter else ""
        raise InputError(
            f"`{parameter}` must be a whole number from {least} to {most:,}, not {value!r}", advice
        )
    return value


def numbers_in(parameter: str, value: int | Sequence[int]) -> list[int]:
    given: list[int] = _listed(value)
    if parameter == "size" and not given:
        raise InputError("`size` is required", "It is the total number of nodes that the group should have.")
    return [number(parameter, one) for one in given]
