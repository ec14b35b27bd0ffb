"""Saying that the law does not cover a run or a question."""


class NoForecastError(ValueError):
    """The arguments are sound, but the law says nothing of them."""

    def __str__(self) -> str:
        return f"no forecast: {self.args[0]}"
