"""Progress on standard error: a bar on a terminal, plain lines elsewhere."""

import os
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta
from typing import TypeVar

from rich import progress
from rich.console import Console

T = TypeVar("T")
SECONDS_BETWEEN_LINES = 15
_STEPS_TO_TRUST = 20  # the first steps of a training are slower than the rest


def clock(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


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
        self.end: float | None = None
        self.step_seconds = 0.0
        """What the forecast takes a step of the present training to cost."""
        self.said: set[str] = set()
        self.bar: progress.Progress | None = None

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self.started

    def expect(self, seconds: float) -> None:
        """Forecast that the command ends in ``seconds``."""
        self.end = time.monotonic() + seconds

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

    A training gives the steps of an ``epoch``, and its speed corrects the whole command's forecast.
    """

    def __init__(self, title: str, total: int, done: int = 0, *, epoch: int = 0) -> None:
        self.title, self.total, self.first, self.epoch = title, total, done, epoch
        self.started = self.printed = time.monotonic()
        self.command, self.is_silent = current_command(), _is_silent()
        self.due = self.started + total * self.command.step_seconds if epoch else None
        self.live, self.bar = sys.stderr.isatty(), None
        if self.live and self.command.end is None and not self.is_silent:
            remaining = progress.TimeRemainingColumn(elapsed_when_finished=True)
            self.bar = _new_bar(progress.MofNCompleteColumn(), remaining)
            self.task = self.bar.add_task(title, total=total, completed=done)
            self.bar.start()

    def update(self, done: int, note: str = "", once: float = 0.0) -> None:
        """``once`` is the seconds so far of work that only the first epoch does."""
        now, command, steps = time.monotonic(), self.command, max(1, done - self.first)
        in_first_epoch = min(self.total - done, max(0, self.epoch - steps))
        left = ((now - self.started - once) * (self.total - done) + once * in_first_epoch) / steps
        if command.end is not None:
            if self.due is not None and (done - self.first >= _STEPS_TO_TRUST or not left):
                command.end, self.due = command.end + now + left - self.due, now + left
            left = max(command.end - now, 0 if self.due else left)
        if self.is_silent:
            return
        if self.bar:
            self.bar.update(self.task, completed=done, description=f"{self.title} {note}")
        elif self.live:
            command.draw(f"{self.title} {done}/{self.total} {note}", left)
        elif done == self.total or now - self.printed >= SECONDS_BETWEEN_LINES:
            self.printed, scope = now, "" if command.end is None else " in all"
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
