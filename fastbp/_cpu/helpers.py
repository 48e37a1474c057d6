"""The threads of teams: when they pay, how they start, and when they end.

A helper outlives its call by a moment, so that a loop of short calls starts it only once. Then it ends: nothing
sleeps in the background. Teams are never freed, so a late helper has nothing to trip over.
"""

import os
import sys

from fastbp._cpu.team import LINE, SIGNAL_WORDS, Team, no_team, offers_task, range_of, work
from fastbp._machine import usable_cores
from fastbp._native.compiler import inline, kernel, primitive
from fastbp._native.records import NULL, Int32, Record, Ref, offset_of
from fastbp._native.system import (
    address,
    address_of_kernel,
    align,
    as_ints,
    as_record,
    atomic_add,
    atomic_read,
    atomic_swap,
    atomic_write,
    c_function,
    clear_bytes,
    clock,
    compare_and_swap,
    flush_denormals,
    larger,
    pause,
    size_of,
    smaller,
    stack_bytes,
    unset,
    yield_processor,
)

LINGER_SECONDS = 0.0005
CYCLES_PER_NEW_THREAD = 400_000  # the least work that repays starting one
CYCLES_PER_SECOND = 2e9  # at least
HELPER_PATIENCE = 400  # pauses before it gives way; an idle helper should be the first to lose its core
GONE, IDLE, WANTED = range(3)
_HIRED_AT, _NEXT_AT = offset_of(Team, "is_hired"), offset_of(Team, "next")


class Pool(Record):
    """What all calls in a process share."""

    teams: Ref[Team]  # the first of a list
    started: int  # helpers, ever
    hired: int  # helpers, now
    cores: int  # what `threads=None` means
    cores_known_until: float  # by the clock
    recent_cycles: float  # of calls that followed one another too closely for helpers to end
    recent_until: float


class Seat(Record):
    """A thread's place in a team's signals."""

    tasks: int
    state: int
    team: Ref[Team]
    thread: int


_STATE_AT, _STARTED_AT, _HIRED_COUNT_AT = offset_of(Seat, "state"), offset_of(Pool, "started"), offset_of(Pool, "hired")
POOL = Pool(cores=usable_cores())


def _forget_helpers() -> None:
    POOL.teams, POOL.cores_known_until, POOL.recent_until, POOL.hired = NULL, 0.0, 0.0, 0


os.register_at_fork(after_in_child=_forget_helpers)

_allocate_zeros = c_function("calloc")
_create_thread, _detach = c_function("pthread_create", Int32), c_function("pthread_detach", Int32)
_this_core, _get_cores = c_function("sched_getcpu", Int32), c_function("sched_getaffinity", Int32)
_set_cores = c_function("pthread_setaffinity_np", Int32)
_MASK_BYTES = 1024


@kernel
def _keep_off_this_core(thread: int) -> None:
    """Linux may queue a new thread behind its busy parent for milliseconds while another core idles."""
    mask, core = as_ints(stack_bytes(_MASK_BYTES)), _this_core()
    clear_bytes(mask, _MASK_BYTES)
    if 0 <= core < 8 * _MASK_BYTES and not _get_cores(0, _MASK_BYTES, address(mask)):
        mask[core >> 6] &= ~(1 << (core & 63))
        _set_cores(thread, _MASK_BYTES, address(mask))  # it is refused if no core is left


_place_thread = _keep_off_this_core if sys.platform == "linux" else primitive()(lambda e, thread: None)


@inline
def _state_of(team: Team, thread: int) -> int:
    return address(range_of(team, thread)) + _STATE_AT


@kernel
def _help(seat: Seat) -> int:
    team, thread, state = seat.team, seat.thread, address(seat) + _STATE_AT
    waited, leaves_at = 0, 0.0
    flush_denormals()
    while True:
        tasks = atomic_read(seat)
        if offers_task(tasks, thread):
            work(team, thread, tasks)
            waited, leaves_at = 0, 0.0
        elif waited < HELPER_PATIENCE:
            pause()
            waited += 1
        else:
            yield_processor()
            if atomic_read(state) == WANTED or not leaves_at:
                leaves_at = clock() + LINGER_SECONDS
            elif clock() > leaves_at and compare_and_swap(state, IDLE, GONE) == IDLE:
                return 0


_HELP = address_of_kernel(_help)


class _Thread(Record):
    identity: int


@inline
def _start_helper(pool: Pool, team: Team, thread: int) -> None:
    seat, new = as_record(Seat, range_of(team, thread)), unset(_Thread)
    seat.team, seat.thread = team, thread
    if _create_thread(address(new), 0, _HELP(), address(seat)):  # the system has no more; others do its share
        atomic_write(_state_of(team, thread), GONE)
    else:
        _place_thread(new.identity)
        _detach(new.identity)
        atomic_add(address(pool) + _STARTED_AT, 1)


@inline
def _free_team(pool: Pool) -> Team:
    """The oldest that nobody has hired, or a new one. Null if there is no memory."""
    link = address(pool)
    while True:
        team = as_record(Team, atomic_read(link))
        if not team:
            memory = _allocate_zeros(size_of(Team) + 8 * (SIGNAL_WORDS + 2 * LINE), 1)
            if not memory:
                return team
            team = as_record(Team, memory)
            team.signals, team.is_hired = align(memory + size_of(Team) + 8 * LINE), 1
            while link:  # past any teams that other threads have added meanwhile
                other = compare_and_swap(link, 0, memory)
                link = other + _NEXT_AT if other else 0
            return team
        if not compare_and_swap(address(team) + _HIRED_AT, 0, 1):
            return team
        link = address(team) + _NEXT_AT


@kernel
def affordable_threads(pool: Pool, wanted: int, cycles: float) -> int:
    """How many this work repays starting, with that of the calls just before it. Races here change only that."""
    now = clock()
    pool.recent_cycles = smaller(cycles, 1e15) + (pool.recent_cycles if now < pool.recent_until else 0.0)
    pool.recent_until = now + smaller(cycles / CYCLES_PER_SECOND, 0.01) + LINGER_SECONDS
    return larger(int(smaller(pool.recent_cycles / CYCLES_PER_NEW_THREAD, float(wanted))), 1)


@kernel
def _hire(pool: Pool, size: int) -> Team:
    """Calls that run at once share the cores: each gets what the others have left."""
    count = address(pool) + _HIRED_COUNT_AT
    helpers = smaller(larger(size, pool.cores) - atomic_add(count, size - 1), size) - 1
    team = _free_team(pool) if helpers > 0 else no_team()
    atomic_add(count, (helpers if team else 0) - (size - 1))
    if team:
        team.size, team.hired_count = helpers + 1, count
        for thread in range(1, team.size):
            if atomic_swap(_state_of(team, thread), WANTED) == GONE:
                _start_helper(pool, team, thread)
    return team


@kernel
def _dismiss(team: Team) -> None:
    for thread in range(1, team.size):
        compare_and_swap(_state_of(team, thread), WANTED, IDLE)
    atomic_add(team.hired_count, 1 - team.size)
    atomic_write(address(team) + _HIRED_AT, 0)


@inline
def hire(pool: Pool, size: int) -> Team:
    """Up to so many threads, or null for one. `dismiss` must follow before the call returns."""
    return _hire(pool, size) if size > 1 else no_team()


@inline
def dismiss(team: Team) -> Team:
    """Returns null."""
    if team:
        _dismiss(team)
    return no_team()
