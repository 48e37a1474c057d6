"""Sharing numbered tasks among threads.

The calling thread runs the whole algorithm, and offers each parallel step to its helpers. Each thread
starts on its own range of the tasks, so that it meets the same data every time, and then takes what others
have left. Nobody waits for a helper that has not begun a task: one that is late, or descheduled on a busy
machine, costs nothing. No result depends on who runs a task.
"""

from fastbp._native.compiler import indirect, inline, kernel
from fastbp._native.records import Ints, Record, Ref
from fastbp._native.system import (
    as_record,
    atomic_add,
    atomic_read,
    atomic_write,
    compare_and_swap,
    pause,
    yield_processor,
)

MOST_THREADS = 1024
LINE = 16  # words between signals: two cache lines, as processors fetch them in pairs
DONE, RANGES = 0, LINE
SIGNAL_WORDS = RANGES + LINE * MOST_THREADS
# A range holds its next task, its stop and the team's size, so that a helper whom the team has shed takes nothing.
_STOP_AT, _SIZE_AT = 26, 52
_MOST_TASKS = (1 << _STOP_AT) - 1
LEADER_PATIENCE = 4000  # pauses before it gives way


class Team(Record):
    size: int
    signals: Ints
    task: int
    context: int
    is_hired: int
    hired_count: int  # where its helpers are counted meanwhile
    next: Ref["Team"]


@indirect
def run_task(address: int, context: int, index: int, thread: int) -> None:
    """Call a task's kernel."""


@inline
def no_team() -> Team:
    return as_record(Team, 0)


@inline
def range_of(team: Team, thread: int) -> Ints:
    return team.signals + (RANGES + LINE * thread)


@inline
def offers_task(tasks: int, thread: int) -> bool:
    return tasks & _MOST_TASKS < tasks >> _STOP_AT & _MOST_TASKS and thread < tasks >> _SIZE_AT


@inline
def work(team: Team, thread: int, tasks: int) -> None:
    """Take all the tasks that are left. `tasks` is what the thread's own range held."""
    finished, size = 0, tasks >> _SIZE_AT
    for turn in range(size):
        owner = thread + turn
        word = range_of(team, owner if owner < size else owner - size)
        seen = atomic_read(word)
        while offers_task(seen, thread):
            held = compare_and_swap(word, seen, seen + 1)
            if held == seen:  # the step cannot end without this task, so `task` and `context` are its own
                run_task(team.task, team.context, seen & _MOST_TASKS, thread)
                finished, held = finished + 1, seen + 1
            seen = held
    if finished:
        atomic_add(team.signals + DONE, finished)


@kernel
def _lead(team: Team, task: int, context: int, first: int, count: int) -> None:
    team.task, team.context, size = task, context, team.size
    atomic_write(team.signals + DONE, 0)
    for thread in range(size - 1, -1, -1):
        start, stop = first + (count * thread + size - 1) // size, first + (count * (thread + 1) + size - 1) // size
        atomic_write(range_of(team, thread), size << _SIZE_AT | stop << _STOP_AT | start)
    work(team, 0, size << _SIZE_AT)
    waited = 0
    while atomic_read(team.signals + DONE) < count:
        if waited < LEADER_PATIENCE:
            pause()
        else:
            yield_processor()
        waited += 1


@inline
def share_range(team: Team, task: int, context: int, first: int, stop: int, worthwhile: bool) -> None:
    """Run tasks `first` to `stop - 1`, and return when all are done. The team may be null."""
    if team and worthwhile and first + 1 < stop <= _MOST_TASKS:
        _lead(team, task, context, first, stop - first)
    else:
        for index in range(first, stop):
            run_task(task, context, index, 0)


@inline
def share(team: Team, task: int, context: int, count: int, worthwhile: bool) -> None:
    share_range(team, task, context, 0, count, worthwhile)
