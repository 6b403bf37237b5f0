"""One trial: the pods of a simulation are placed one by one, as a scheduler might, and none is moved again.

A pod is left over only after every Node has been ruled out for it. So that this stays quick in a large, full
cluster, a trial remembers what each block of Nodes has left at most, and which kinds of pod found no room.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from random import Random

import msgspec

from nodeops.kube.objects import Pod
from nodeops.kube.quantities import Amounts
from nodeops.kube.scheduling.hosts import UNKNOWN, Host
from nodeops.kube.scheduling.misfit import Misfit, Rule
from nodeops.kube.scheduling.pools import BLOCK, Block
from nodeops.kube.scheduling.simulation import Candidate, Simulation

Option = tuple[Host, Misfit | None]  # a Node, and any doubt about it


@dataclass(eq=False)
class Kind:
    """Pods that every Node answers alike."""

    pool: list[Block]


class Mover(msgspec.Struct, eq=False, gc=False):
    pod: Pod
    candidate: Candidate
    kind: Kind
    home: Host | None  # the Node to try first


def kind_key(candidate: Candidate) -> Hashable:
    needs = candidate.needs
    disks, rules = needs.volumes.disks, tuple(candidate.rules)
    return needs.node_rules, needs.asked, needs.ports, disks, rules, needs.priority


class Trial:
    def __init__(self, simulation: Simulation, random: Random | None, choices: int) -> None:
        """A pod gets the emptiest of `choices` random Nodes that fit or, without `random`, the first."""
        self._simulation, self._random, self._choices = simulation, random, choices
        self.left_over: dict[Mover, Option | None] = {}  # each with the Node that came closest, if one did
        self.unsure: dict[Mover, Misfit] = {}
        self._shuffle = (random or Random(0)).shuffle
        self._closest: Option | None = None
        self._turn: dict[int, int] = {}  # for each pool, BLOCK times the block to begin with
        self._roomiest: dict[Block, list[Amounts]] = {}
        self._refused: dict[Kind, tuple[list[Hashable], Option | None]] = {}
        self._never_sure: set[Kind] = set()

    def run(self, movers: Sequence[Mover]) -> "Trial":
        """As if all the pods were evicted at once."""
        self._simulation.reset()
        self._place_all(movers)
        return self

    def run_node_by_node(self, movers: Sequence[Mover]) -> "Trial":
        """As if each Node were drained only when the pods of the one before have been placed."""
        simulation = self._simulation
        simulation.reset()
        by_node: dict[str, list[Mover]] = {name: [] for name in simulation.leaving}
        for mover in movers:
            by_node.setdefault(node := mover.pod.spec.node_name, []).append(mover)
            if node in simulation.leaving:
                simulation.keep(mover.candidate, node)
        for node, some in by_node.items():
            for mover in some if node in simulation.leaving else ():
                simulation.evict(mover.candidate, node)
            self._place_all(some)
        return self

    def _place_all(self, movers: Sequence[Mover]) -> None:
        if at_home := [mover for mover in movers if mover.home]:
            self._shuffle(at_home)  # In the order of their zones, spread pods would need many rounds.
            settled = set(_in_rounds(self._go_home, at_home))
            movers = [mover for mover in movers if mover not in settled]
        _in_rounds(self._place, movers)

    def _go_home(self, mover: Mover) -> bool:
        candidate, home = mover.candidate, mover.home
        if not home or candidate.needs.node_rules.misfit(home) or self._simulation.misfit(candidate, home):
            return False
        self._simulation.put(candidate, home)
        return True

    def _place(self, mover: Mover) -> bool:
        candidate, kind = mover.candidate, mover.kind
        if (refused := self._refused.get(kind)) is None or refused[0] != _progress(candidate):
            self._closest = None
            if option := self._choose(mover):
                self._simulation.put(candidate, option[0])
                self.left_over.pop(mover, None)
                if option[1]:
                    self.unsure[mover] = option[1]
                    self._never_sure.add(kind)
                return True
            refused = self._refused[kind] = _progress(candidate), self._closest
        self.left_over[mover] = refused[1]
        return False

    def _choose(self, mover: Mover) -> Option | None:
        doubtful = None
        for block in self._blocks(mover):
            option = self._choose_in(block, mover)
            if option and (not option[1] or mover.kind in self._never_sure):
                return option
            doubtful = doubtful or option
        return doubtful

    def _blocks(self, mover: Mover) -> Iterator[Block]:
        needs, pool = mover.candidate.needs, mover.kind.pool
        if (partners := mover.candidate.partners) and len(pool) > 1:
            domains = self._simulation.pools.by_label(partners.key)
            # If its partners are in a few of many domains, it is quicker to go straight to those.
            narrowed = partners.counts or not needs.self_affine
            if narrowed and len(domains) > BLOCK >= len(partners.counts) and UNKNOWN not in domains:
                yield from (Block(needs.node_rules, domains.get(value, ())) for value in partners.counts)
                yield from islice((block for block in pool if block.hosts), 1)  # for the reason to give
                return
        turn = self._turn.get(id(pool), 0) + (self._random is not None)
        for step in range(len(pool)):
            self._turn[id(pool)] = turn + step * BLOCK
            block = pool[(turn // BLOCK + step) % len(pool)]
            roomiest = self._roomiest.get(block)
            # One full block is searched all the same, for the reason to give.
            if roomiest is None or not self._closest or any(_covers(free, needs.asked) for free in roomiest):
                yield block

    def _choose_in(self, block: Block, mover: Mover) -> Option | None:
        hosts, simulation = block.hosts, self._simulation
        start = int(self._random.random() * len(hosts)) if self._random else 0
        sure, doubtful, full = [], None, 0
        for at in range(start - len(hosts), start):
            host, unsure = hosts[at]
            if not (misfit := simulation.misfit(mover.candidate, host) or unsure):
                sure.append(host)
                if len(sure) == self._choices:
                    break
                continue
            if not misfit.certain:
                doubtful = doubtful or (host, misfit)
            elif not self._closest or not self._closest[1] or misfit.rule > self._closest[1].rule:
                self._closest = host, misfit
            full += misfit.rule == Rule.RESOURCES
            if misfit.topology_key and block.shares(misfit.topology_key):
                break
        if sure:
            return (max(sure, key=self._emptiness) if len(sure) > 1 else sure[0]), None
        if full == len(hosts) and len(mover.kind.pool) > 1:
            self._roomiest[block] = _roomiest(simulation.free(host) for host, _ in hosts)
        return doubtful

    def _emptiness(self, host: Host) -> float:
        free, whole = self._simulation.free(host), host.allocatable
        return sum(free[name] / whole[name] for name in ("cpu", "memory") if whole.get(name))


def _in_rounds(place: Callable[[Mover], bool], waiting: Sequence[Mover]) -> list[Mover]:
    """Those that got a Node. Like the scheduler, it tries again those that may be waiting for another pod."""
    placed: list[Mover] = []
    while True:
        before, again = len(placed), []
        for mover in waiting:
            if place(mover):
                placed.append(mover)
            elif mover.candidate.waits_for_others:
                again.append(mover)
        if len(placed) == before:
            return placed
        waiting = again


def _progress(candidate: Candidate) -> list[Hashable]:
    """Room only shrinks, so a pod that found none need not look again until this has changed."""
    return [rule.progress() for rule in candidate.rules]


def _covers(free: Amounts, asked: Iterable[tuple[str, int]]) -> bool:
    for name, amount in asked:  # noqa: SIM110 (this is the innermost loop, and all() is slower)
        if amount > free.get(name, 0):
            return False
    return True


def _roomiest(frees: Iterable[Amounts]) -> list[Amounts]:
    """Those that no other matches in every resource. What fits on none of these fits on none of the rest."""
    kept: list[Amounts] = []
    for free in sorted(frees, key=lambda one: (one.get("cpu", 0), one.get("memory", 0)), reverse=True):
        if free.get("pods", 0) > 0:
            capped = free | {"pods": 1000}  # a pod takes only one
            if not any(_covers(other, capped.items()) for other in kept):
                kept.append(capped)
    return kept
