"""The one schedule by which teachers lose their weight."""

from dataclasses import dataclass

SHARE = 0.8
"""The fraction of a run after which the teachers' loss is 0, by default."""


@dataclass
class Fade:
    """Falls from 1 to 0 over ``steps``, or stays at 1 without them.

    A student that is held to its teachers to the end cannot learn what they do not know.

    >>> [Fade(4, step).strength for step in (0, 1, 4, 9)], Fade(None, 9).strength
    ([1.0, 0.75, 0.0, 0.0], 1.0)
    """

    steps: float | None = None
    step: int = 0

    @property
    def strength(self) -> float:
        if self.steps is None:
            return 1.0
        return 1 - self.step / self.steps if self.step < self.steps else 0.0

    def take_step(self, training: bool) -> float:
        """Return the strength for a batch, and count it if it trains."""
        strength = self.strength
        if training and self.steps is not None:
            self.step += 1
        return strength

    def follow(self, share: float | None, step: int, steps: int) -> None:
        """Take the place of a run that is at ``step`` of ``steps``, and fades over a ``share``."""
        self.steps, self.step = share and share * steps, step
