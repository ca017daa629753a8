"""A group's step time, fitted as `seconds_per_step + seconds_per_token * num_tokens`.

On a GPU the fixed part is worth hundreds of tokens. So a step's time divided by its tokens says how busy a group is,
and not how fast.
"""

from collections import deque
from collections.abc import Iterable
from functools import cached_property
from typing import NamedTuple

MEAN_DECAY = 0.9
MIN_TOKEN_DIFFERENCE = 16  # Between two steps that are closer in size, the difference in time is mostly noise.
MIN_SLOPES = 5  # One stalled step spoils two slopes, which the median of five ignores.
MAX_SLOPES = 15
DEFAULT_OVERHEAD_TOKENS = 16  # What the fixed part is taken to be worth until the slope is known.
MAX_OVERHEAD_TOKENS = 1024  # The most that the fixed part can be worth, so that noise never makes tokens look free.


class StepTime(NamedTuple):
    seconds_per_step: float
    seconds_per_token: float


class StepTimeModel:
    """A line through the mean of the recent steps, with the median slope between consecutive steps of different sizes.

    A long run of equal decode steps moves the line and leaves its slope alone, where least squares would lose it.
    """

    def __init__(self) -> None:
        self.mean_tokens = 0.0
        self.mean_seconds = 0.0  # Zero until a step has been timed.
        self.longest_seconds = 0.0  # Of a recent step. It fades as the mean does.
        self._last_num_tokens = 0
        self._last_seconds = 0.0
        self._slopes: deque[float] = deque(maxlen=MAX_SLOPES)
        self._fitted: StepTime | None = None

    def record(self, num_tokens: int, seconds: float) -> None:
        if self.mean_seconds:
            self.mean_tokens += (1 - MEAN_DECAY) * (num_tokens - self.mean_tokens)
            self.mean_seconds += (1 - MEAN_DECAY) * (seconds - self.mean_seconds)
            token_difference = num_tokens - self._last_num_tokens
            if abs(token_difference) >= MIN_TOKEN_DIFFERENCE:
                self._slopes.append((seconds - self._last_seconds) / token_difference)
        else:
            self.mean_tokens = num_tokens
            self.mean_seconds = seconds
        self.longest_seconds = max(seconds, MEAN_DECAY * self.longest_seconds)
        self._last_num_tokens = num_tokens
        self._last_seconds = seconds
        self._fitted = None

    def num_steps_within(self, seconds: float, num_tokens: int) -> int:
        """How many steps of this size fit in the time, going by the last step. 0 if that one was smaller."""
        if num_tokens > self._last_num_tokens or not self._last_seconds:
            return 0
        return int(seconds / self._last_seconds)

    def fit(self) -> StepTime | None:
        """None until enough steps of different sizes have been timed."""
        if self._fitted is None and len(self._slopes) >= MIN_SLOPES:
            median = sorted(self._slopes)[len(self._slopes) // 2]
            lowest = self.mean_seconds / (self.mean_tokens + MAX_OVERHEAD_TOKENS)
            highest = self.mean_seconds / self.mean_tokens  # At this slope a step has no fixed part.
            self._fitted = self._with_slope(min(max(median, lowest), highest))
        return self._fitted

    def assume(self, fastest: StepTime) -> StepTime:
        """For a group with no fit. What is unknown is taken from `fastest`, so the group gets work and is measured."""
        return self._with_slope(fastest.seconds_per_token) if self.mean_seconds else fastest

    def guess(self) -> StepTime:
        """For a group with timed steps and no fit, from its own steps alone."""
        return self._with_slope(self.mean_seconds / (self.mean_tokens + DEFAULT_OVERHEAD_TOKENS))

    def _with_slope(self, seconds_per_token: float) -> StepTime:
        seconds_per_step = self.mean_seconds - seconds_per_token * self.mean_tokens
        return StepTime(max(0.0, seconds_per_step), seconds_per_token)


class StepTimeEstimates:
    """A step time for each of the groups with these models, also for those with no fit. It holds for one moment."""

    def __init__(self, models: Iterable[StepTimeModel]) -> None:
        self._models = models

    def of(self, model: StepTimeModel) -> StepTime:
        return model.fit() or model.assume(self._fastest)

    @cached_property
    def _fastest(self) -> StepTime:
        """The lowest of each term among the groups. Before any step has been timed, only the terms' ratio matters."""
        step_times = [model.fit() or model.guess() for model in self._models if model.mean_seconds]
        if not step_times:
            return StepTime(seconds_per_step=DEFAULT_OVERHEAD_TOKENS, seconds_per_token=1)
        seconds_per_step, seconds_per_token = zip(*step_times, strict=True)
        return StepTime(min(seconds_per_step), min(seconds_per_token))
