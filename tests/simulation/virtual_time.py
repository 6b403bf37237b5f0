"""Threads that take turns in a repeatable order, on a clock that jumps to the next thing that is due.

`install` replaces the clocks, threads and locks of the standard library for the whole process, so it is
only for a process that does nothing else. Each thread becomes a greenlet that runs until it blocks. Events,
futures and thread pools are built on locks, so they follow. The code under test is not changed at all.
"""

import heapq
import itertools
import os
import queue
import random
import threading
import time

import greenlet

BOOT = 1000.0  # What the monotonic clock shows when a schedule begins.
_real_time, _real_gmtime = time.time, time.gmtime


class Task(greenlet.greenlet):
    """A thread. Its `process` is the run that it belongs to, or None in the sandbox and the adversary."""

    def __init__(self, work, name, process, memory):
        super().__init__(parent=scheduler.root)
        self.work, self.name, self.process, self.memory = work, name, process, memory
        self.creator = greenlet.getcurrent()
        self.number = next(scheduler.numbers)
        self.turn = 0  # A wake-up that was meant for an earlier turn is ignored.
        self.killed = False
        self.joiners = []

    def run(self):
        try:
            if not self.killed:
                self.work()
        except Exception as error:
            if not self.killed:
                scheduler.crashes.append(error)
        finally:
            del scheduler.tasks[self.number]
            # A thread with a name of its own works in the background, and nobody waits for its result.
            if self.memory and self.name.startswith("Thread") and self.creator.memory:
                self.creator.memory.learn_from(self.memory)
            for task in self.joiners:
                scheduler.wake(task)


class Scheduler:
    def __init__(self):
        self.reset(0)

    def reset(self, seed):
        self.now = 0.0
        self.epoch = int(_real_time())
        self.root = greenlet.getcurrent()
        self.numbers = itertools.count()
        self.tasks = {}
        self.crashes = []
        self.entropy = random.Random(f"entropy {seed}")
        self._due = []
        random.seed(seed)

    def spawn(self, work, name, process=None, memory=None):
        task = Task(work, name, process, memory)
        self.tasks[task.number] = task
        self.wake(task)
        return task

    def call_later(self, seconds, work):
        """`work` runs between the turns of the tasks, and must not block."""
        heapq.heappush(self._due, (self.now + seconds, next(self.numbers), 0, work))

    def wake(self, task, after=0.0):
        heapq.heappush(self._due, (self.now + after, task.number, task.turn, task))

    def block(self, timeout=None):
        """Give up the turn until someone wakes this task, or the timeout is over."""
        task = greenlet.getcurrent()
        if not task.killed:
            if timeout is not None:
                self.wake(task, max(timeout, 1e-6))
            self.root.switch()
        if task.killed:
            raise greenlet.GreenletExit

    def sleep(self, seconds):
        end = self.now + seconds
        self.block(seconds)
        while self.now < end:
            self.block(end - self.now)

    def join(self, task, timeout=None):
        end = None if timeout is None else self.now + timeout
        while not task.dead and (end is None or self.now < end):
            task.joiners.append(greenlet.getcurrent())
            self.block(None if end is None else end - self.now)

    def kill(self, process):
        """Its tasks unwind, but can no longer wait or make a call. To the cluster that is a SIGKILL."""
        for task in self.tasks.values():
            if task.process is process:
                task.killed = True
                self.wake(task)

    def run(self, work, longest):
        """Run `work` and all that it starts. False if it has not ended after `longest` seconds."""
        main = self.spawn(work, "schedule")
        while not main.dead and self._due and self.now < longest:
            self.now, _, turn, due = heapq.heappop(self._due)
            if not isinstance(due, Task):
                due()
            elif due.turn == turn and not due.dead:
                due.turn += 1
                due.switch()
        ended = main.dead
        while self.tasks:
            task = next(iter(self.tasks.values()))
            task.killed = True
            task.switch()
        return ended


scheduler = Scheduler()
current = greenlet.getcurrent


class Lock:
    def __init__(self):
        self._held = False
        self._waiting = []

    def acquire(self, blocking=True, timeout=-1):
        end = None if timeout < 0 else scheduler.now + timeout
        while self._held:
            if not blocking or (end is not None and scheduler.now >= end):
                return False
            self._waiting.append(current())
            try:
                scheduler.block(None if end is None else end - scheduler.now)
            finally:
                self._waiting.remove(current())
        self._held = True
        return True

    def release(self):
        self._held = False
        for task in self._waiting:
            scheduler.wake(task)

    def locked(self):
        return self._held

    def _at_fork_reinit(self):
        self._held = False

    __enter__ = acquire

    def __exit__(self, *_):
        self.release()


class RLock(Lock):
    _owner, _depth = None, 0

    def acquire(self, blocking=True, timeout=-1):
        if self._owner is not current() and not super().acquire(blocking, timeout):
            return False
        self._owner, self._depth = current(), self._depth + 1
        return True

    def release(self):
        self._depth -= 1
        if self._depth <= 0:
            self._owner, self._depth = None, 0
            super().release()

    def _is_owned(self):
        return self._owner is current()

    __enter__ = acquire


def _start(thread):
    creator = current()
    memory = getattr(creator, "memory", None)
    process = getattr(creator, "process", None)
    thread.task = scheduler.spawn(thread.run, thread.name, process, memory and memory.copy())
    thread.task.killed = getattr(creator, "killed", False)


def install():
    """Call this before importing anything that keeps a reference to a clock."""

    def uptime(*_):
        return BOOT + scheduler.now

    def wall():
        return scheduler.epoch + scheduler.now

    time.monotonic = time.perf_counter = time.clock_gettime = threading._time = queue.time = uptime
    time.time, time.sleep = wall, scheduler.sleep
    time.time_ns = lambda: int(wall() * 1e9)
    time.gmtime = lambda seconds=None: _real_gmtime(wall() if seconds is None else seconds)
    os.urandom = random._urandom = lambda size: scheduler.entropy.randbytes(size)
    threading.Lock = threading._allocate_lock = Lock
    threading.RLock = RLock
    queue.SimpleQueue = queue._PySimpleQueue
    threading.Thread.start = _start
    threading.Thread.join = lambda thread, timeout=None: scheduler.join(thread.task, timeout)
    threading.Thread.is_alive = lambda thread: hasattr(thread, "task") and not thread.task.dead
