"""Sharing numbered tasks among threads.

The calling thread runs the whole algorithm, and offers each parallel step to its helpers. Each thread
starts on its own range of the tasks, so that it meets the same data every time, and then takes what others
have left. Nobody waits for a helper that has not begun a task: one that is late, or descheduled on a busy
machine, costs nothing. No result depends on who runs a task.
"""

import contextlib
from collections.abc import Iterator

from fastbp._machine import start_on_other_cores
from fastbp._native.compiler import indirect, inline, kernel
from fastbp._native.records import Address, Ints, Record, address_of, aligned_zeros
from fastbp._native.system import (
    atomic_add,
    atomic_read,
    atomic_write,
    compare_and_swap,
    flush_denormals,
    pause,
    restore_mode,
    yield_processor,
)
from fastbp._native.target import PRECISIONS

LINE = 16  # words between signals: two cache lines, as processors fetch them in pairs
DISMISSED, DONE, RANGES = 0, LINE, 2 * LINE  # a range is (stop << 32) | next
# Pauses before a waiting thread gives way. An idle helper should be the first to lose its core.
HELPER_PATIENCE, LEADER_PATIENCE = 400, 4000
MOST_THREADS = 1024


class Team(Record):
    size: int
    signals: Ints
    task: int
    context: int


@indirect
def run_task(address: int, context: int, index: int, thread: int) -> None:
    """Call a task's kernel."""


@inline
def _work(team: Team, thread: int) -> None:
    finished = 0
    for turn in range(team.size):
        owner = thread + turn
        word = team.signals + (RANGES + LINE * (owner if owner < team.size else owner - team.size))
        seen = atomic_read(word)
        while seen & 0xFFFFFFFF < seen >> 32:
            held = compare_and_swap(word, seen, seen + 1)
            if held == seen:  # the step cannot end without this task, so `task` and `context` are its own
                run_task(team.task, team.context, seen & 0xFFFFFFFF, thread)
                finished, held = finished + 1, seen + 1
            seen = held
    if finished:
        atomic_add(team.signals + DONE, finished)


@inline
def _wait(waited: int, patience: int) -> int:
    if waited < patience:
        pause()
    else:
        yield_processor()
    return waited + 1


@kernel
def _lead(team: Team, task: int, context: int, first: int, count: int) -> None:
    team.task, team.context = task, context
    atomic_write(team.signals + DONE, 0)
    for thread in range(team.size - 1, -1, -1):
        start = first + (count * thread + team.size - 1) // team.size
        stop = first + (count * (thread + 1) + team.size - 1) // team.size
        atomic_write(team.signals + (RANGES + LINE * thread), stop << 32 | start)
    _work(team, 0)
    waited = 0
    while atomic_read(team.signals + DONE) < count:
        waited = _wait(waited, LEADER_PATIENCE)


@kernel
def _help(team: Team, thread: int) -> int:
    mode, waited = flush_denormals(), 0
    while not atomic_read(team.signals + DISMISSED):
        own = atomic_read(team.signals + (RANGES + LINE * thread))
        if own & 0xFFFFFFFF < own >> 32:
            _work(team, thread)
            waited = 0
        else:
            waited = _wait(waited, HELPER_PATIENCE)
    restore_mode(mode)
    return 0


@inline
def share_range(team: Team, task: int, context: int, first: int, stop: int, worthwhile: bool) -> None:
    """Run tasks `first` to `stop - 1`, and return when all are done. The team may be null."""
    if team and worthwhile and stop - first > 1:
        _lead(team, task, context, first, stop - first)
    else:
        for index in range(first, stop):
            run_task(task, context, index, 0)


@inline
def share(team: Team, task: int, context: int, count: int, worthwhile: bool) -> None:
    share_range(team, task, context, 0, count, worthwhile)


@contextlib.contextmanager
def team_of(size: int) -> Iterator[Address]:
    """A team's address, or 0 for one thread. Helpers end with the block, so none outlives an error or a fork."""
    if size <= 1:
        yield 0
        return
    signals = aligned_zeros(RANGES + LINE * size, "int64")
    team, help_leader = Team(size, address_of(signals)), _help.callable(PRECISIONS["float64"], releases_gil=True)

    def run_helper(thread: int, keep_alive: object = signals) -> None:
        help_leader(address_of(team), thread)

    try:
        with contextlib.suppress(RuntimeError):  # the system has no more threads; the leader does their share
            start_on_other_cores(run_helper, size - 1)
        yield address_of(team)
    finally:
        signals[DISMISSED] = 1
