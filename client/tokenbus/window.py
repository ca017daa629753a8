"""Flow control for a job of many requests: how many may be open at once."""

GROWTH_PER_REPLY = 0.25  # A server that stays full then refuses one request for every four that it answers.


class Window:
    """Shrinks to what the server has taken when it refuses a request, and grows back with each reply."""

    def __init__(self, max_size: int) -> None:
        self.num_open = 0
        self._max_size = max_size
        self._size = float(max_size)

    @property
    def has_room(self) -> bool:
        return self.num_open + 1 <= self._size

    def on_sent(self) -> None:
        self.num_open += 1

    def on_ended(self) -> None:
        self.num_open -= 1
        self._size = min(self._size + GROWTH_PER_REPLY, self._max_size)

    def on_refused(self) -> None:
        """There is room again once an open request ends. With none open there is room at once, so pause first."""
        self.num_open -= 1
        self._size = max(1, self.num_open)
