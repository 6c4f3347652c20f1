"""Progress on standard error: a bar on a terminal, plain lines elsewhere."""

import os
import sys
import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta
from typing import TypeVar

from rich import progress
from rich.console import Console

T = TypeVar("T")
SECONDS_BETWEEN_LINES = 15
_STEPS_TO_TRUST, _SECONDS_TO_TRUST = 20, 10  # the first steps are slower than the rest
_RECENT_STEPS = 200


def clock(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


def as_table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _new_bar(*columns: progress.ProgressColumn) -> progress.Progress:
    title = progress.TextColumn("{task.description}", markup=False)
    console = Console(stderr=True)
    return progress.Progress(
        title, progress.BarColumn(), *columns, console=console, redirect_stdout=False
    )


class Command:
    """The progress of a whole command. Once its end is forecast, all its work shares one bar."""

    def __init__(self) -> None:
        self.started = time.monotonic()
        self.steps: float | None = None
        """The work that is left, in training steps."""
        self.step_seconds = self.other_seconds = 0.0
        """What a real step has lately taken, and what the rest of the work takes beside them."""
        self.deadline: float | None = None
        """While it is set, work that would end after so many seconds is refused."""
        self.said: set[str] = set()
        self.bar: progress.Progress | None = None

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self.started

    @property
    def left(self) -> float | None:
        if self.steps is None or not self.step_seconds:
            return None
        return max(0, self.steps) * self.step_seconds + self.other_seconds

    def announce(self, note: str = "") -> None:
        if self.left is not None and "total" not in self.said:
            self.said.add("total")
            say(f"This takes about {clock(self.elapsed + self.left)} in all{note}")

    def draw(self, title: str, left: float) -> None:
        if self.bar is None:
            self.bar = _new_bar(progress.TextColumn("{task.fields[left]} left in all"))
            self.bar.add_task(title, left=clock(left))
            self.bar.start()
        done, (task,) = self.elapsed, self.bar.task_ids
        self.bar.update(
            task, description=title, completed=done, total=done + left, left=clock(left)
        )


_command: ContextVar[Command | None] = ContextVar("command", default=None)
_is_quiet: ContextVar[bool] = ContextVar("quiet", default=False)


def current_command() -> Command:
    """Outside ``whole_command`` this is a new one, which nothing displays."""
    return _command.get() or Command()


@contextmanager
def whole_command() -> Iterator[None]:
    token = _command.set(command := Command())
    try:
        yield
        if command.bar:
            command.draw("done", 0)
    finally:
        _command.reset(token)
        if command.bar:
            command.bar.stop()


@contextmanager
def quiet() -> Iterator[None]:
    token = _is_quiet.set(True)
    try:
        yield
    finally:
        _is_quiet.reset(token)


def _is_silent() -> bool:
    return _is_quiet.get() or os.environ.get("RANK", "0") != "0"


def say(text: str, *, once: bool = False) -> None:
    """Print a line on standard error. Under ``torchrun``, only the first rank does."""
    said = current_command().said if once else set()
    if not _is_silent() and text not in said:
        said.add(text)
        print(text, file=sys.stderr)


class Progress:
    """The progress of one piece of work with a known number of steps.

    The steps of one that ``trains`` set the pace of the whole command's forecast.
    """

    def __init__(self, title: str, total: int, done: int = 0, *, trains: bool = False) -> None:
        self.title, self.total, self.trains = title, total, trains
        self.started = self.printed = time.monotonic()
        self.recent = deque([(done, self.started)], _RECENT_STEPS)
        self.command, self.is_silent = current_command(), _is_silent()
        self.live, self.bar = sys.stderr.isatty(), None
        if trains and self.command.steps is not None:
            self.command.steps -= done
        if self.live and self.command.left is None and not self.is_silent:
            remaining = progress.TimeRemainingColumn(elapsed_when_finished=True)
            self.bar = _new_bar(progress.MofNCompleteColumn(), remaining)
            self.task = self.bar.add_task(title, total=total, completed=done)
            self.bar.start()

    def _seconds_left(self, done: int) -> float:
        now, command, before = time.monotonic(), self.command, self.recent[-1][0]
        self.recent.append((done, now))
        first, then = self.recent[min(2, len(self.recent) - 2)]
        step = (now - then) / max(1, done - first)
        left, is_late = step * (self.total - done), now - self.started > _SECONDS_TO_TRUST
        if is_late and command.deadline and command.elapsed + left > command.deadline:
            raise ValueError(f"--time is too short: {self.title} alone takes {clock(left)} more")
        if self.trains and command.steps is not None:
            command.steps -= done - before
            if len(self.recent) > (3 if is_late else _STEPS_TO_TRUST) or not left:
                command.step_seconds = step
                command.announce()
        return left if command.left is None else max(command.left, left)

    def update(self, done: int, note: str = "") -> None:
        left, now, command = self._seconds_left(done), time.monotonic(), self.command
        if self.is_silent:
            return
        if self.bar and command.left is not None:  # the command's own bar takes over
            self.bar.stop()
            self.bar = None
        if self.bar:
            self.bar.update(self.task, completed=done, description=f"{self.title} {note}")
        elif self.live:
            command.draw(f"{self.title} {done}/{self.total} {note}", left)
        elif done == self.total or now - self.printed >= SECONDS_BETWEEN_LINES:
            self.printed, scope = now, "" if command.left is None else " in all"
            parts = [f"{done}/{self.total}", note, f"{clock(left)} left{scope}"]
            print(f"{self.title}:", ", ".join(filter(None, parts)), file=sys.stderr)

    def close(self) -> None:
        if self.bar:
            self.bar.stop()


def track(items: Iterable[T], title: str, total: int) -> Iterator[T]:
    """Yield ``items`` while showing progress."""
    shown = Progress(title, total)
    try:
        for done, item in enumerate(items, 1):
            yield item
            shown.update(done)
    finally:
        shown.close()
