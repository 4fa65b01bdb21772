"""The options of the `forecast` source."""

from typing import Annotated

from minidl.config import Limits, Section
from minidl.data.sources.table.options import TableOptions
from minidl.tasks.forecast import TASK_TYPE

MAX_HORIZON = 1000
MAX_SEASON = 366  # the structural models' cost grows with the square of the window, which holds two seasons


class ForecastOptions(TableOptions):
    task: Section | None = Section({"type": TASK_TYPE})
    horizon: Annotated[int, Limits(ge=1, le=MAX_HORIZON)] | None = None
    """The number of future steps to predict."""
    series: str | list[str] | None = None
    """The column or columns that identify a series. By default, those that tell rows of one time apart."""
    calendar: list[str] | None = None
    """In place of `time`, the columns of the year, and of the quarter, month, day or hour. With [], the rows
    of each series are consecutive steps."""
    known: list[str] | None = None
    """Columns whose future values are known, such as prices. By default, those that are filled in the rows
    after the last target."""
    season: Annotated[int, Limits(ge=1, le=MAX_SEASON)] | None = None
    """The number of steps in a season, or 1 for none. By default it is inferred."""

    def validate(self) -> None:
        super().validate()
        for name in ("inputs", "group", "split", "exclude", "ids"):
            if getattr(self, name):
                raise ValueError(f"{name} does not apply to a forecast")
        if self.horizon is None:
            raise ValueError("a forecast needs the number of future steps: pass --horizon, or set horizon")
        if len(self.target_names) != 1:
            raise ValueError("a forecast needs one target column: pass --target, or set target")

    @property
    def series_names(self) -> list[str]:
        return [self.series] if isinstance(self.series, str) else self.series or []

    @property
    def time_names(self) -> list[str]:
        return [self.time] if self.time else self.calendar or []
