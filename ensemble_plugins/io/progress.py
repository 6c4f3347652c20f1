"""Progress on standard error: a bar on a terminal, plain lines elsewhere."""

import os
import sys
import time
from collections.abc import Iterable, Iterator
from datetime import timedelta
from typing import TypeVar

from rich import progress
from rich.console import Console

T = TypeVar("T")
SECONDS_BETWEEN_LINES = 15


def say(text: str) -> None:
    """Print a line on standard error. Under ``torchrun``, only the first rank does."""
    if os.environ.get("RANK", "0") == "0":
        print(text, file=sys.stderr)


class Progress:
    """The progress of one piece of work with a known number of steps."""

    def __init__(self, title: str, total: int, done: int = 0) -> None:
        self.title, self.total, self.first = title, total, done
        self.started = self.printed = time.monotonic()
        self.bar = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TimeRemainingColumn(elapsed_when_finished=True),
            console=Console(stderr=True),
            redirect_stdout=False,
        )
        self.task = self.bar.add_task(title, total=total, completed=done)
        self.live = sys.stderr.isatty()
        if self.live:
            self.bar.start()

    def update(self, done: int, note: str = "") -> None:
        now = time.monotonic()
        if self.live:
            self.bar.update(self.task, completed=done, description=f"{self.title} {note}")
        elif done == self.total or now - self.printed >= SECONDS_BETWEEN_LINES:
            self.printed = now
            left = (now - self.started) * (self.total - done) / (done - self.first)
            parts = [f"{done}/{self.total}", note, f"{timedelta(seconds=round(left))} left"]
            print(f"{self.title}:", ", ".join(filter(None, parts)), file=sys.stderr)

    def close(self) -> None:
        if self.live:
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
