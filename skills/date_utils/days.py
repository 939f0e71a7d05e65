"""Calendar arithmetic that every language shares. Weeks run from Monday to Sunday."""

from __future__ import annotations

import calendar
import re
from collections.abc import Callable, Sequence
from datetime import date, timedelta

WEEKDAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")

Rule = tuple[str, Callable[..., date]]
"""A pattern for a whole phrase, and the function that turns its groups into a day."""


class DateError(Exception):
    """Why a text names no single day, and what to send instead."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


def first_match(rules: Sequence[Rule], text: str) -> date | None:
    for pattern, build in rules:
        if match := re.fullmatch(pattern, text):
            return build(*match.groups())
    return None


def out_of_range() -> DateError:
    return DateError("invalid_date", "falls outside the years 1 to 9999. Send a nearer date.")


def month_length(year: int, month: int) -> int:
    if not 1 <= year <= 9999:
        raise out_of_range()
    if not 1 <= month <= 12:
        raise DateError("invalid_date", f"has month {month}. Send YYYY-MM-DD, with a month from 1 to 12.")
    return calendar.monthrange(year, month)[1]


def day_of(year: int, month: int, day: int) -> date:
    length = month_length(year, month)
    if not 1 <= day <= length:
        raise DateError("invalid_date", f"does not exist. Send a day from 1 to {length} for {year:04}-{month:02}.")
    return date(year, month, day)


def shift(start: date, count: int, unit: str) -> date:
    """Moves by days, weeks, months or years. January 31 plus a month is the last day of February."""
    if unit in ("day", "week"):
        return start + timedelta(days=count * (7 if unit == "week" else 1))
    year, month = divmod(start.year * 12 + start.month - 1 + count * (12 if unit == "year" else 1), 12)
    return date(year, month + 1, min(start.day, month_length(year, month + 1)))


def in_week(today: date, weeks: int, weekday: int) -> date:
    return today + timedelta(days=7 * weeks + weekday - today.weekday())


def nearest(start: date, weekday: int, direction: int) -> date:
    """The closest such weekday after (1) or before (-1) `start`, never `start` itself."""
    return start + timedelta(days=direction * ((direction * (weekday - start.weekday())) % 7 or 7))


def edge(inside: date, unit: str, *, last: bool) -> date:
    """The first or last day of the week, month or year that holds `inside`."""
    if unit == "week":
        return in_week(inside, 0, 6 if last else 0)
    if unit == "month":
        return inside.replace(day=month_length(inside.year, inside.month) if last else 1)
    return inside.replace(month=12, day=31) if last else inside.replace(month=1, day=1)


def nth_weekday(inside: date, position: int, weekday: int) -> date:
    """The first to fifth such weekday of the month that holds `inside`, or with -1 the last."""
    first = inside.replace(day=1)
    matches = range(1 + (weekday - first.weekday()) % 7, month_length(first.year, first.month) + 1, 7)
    if position > len(matches):
        month, name = first.isoformat()[:7], WEEKDAYS[weekday]
        raise DateError("invalid_date", f"does not exist: {month} has {len(matches)} {name}s. Ask for the last one.")
    return first.replace(day=matches[position - 1 if position > 0 else -1])


def on_weekday(day: date, weekday: int) -> date:
    """Checks a date that was written together with its weekday."""
    if day.weekday() != weekday:
        raise DateError(
            "ambiguous_date",
            f"contradicts itself: {day} is a {WEEKDAYS[day.weekday()]}. "
            f"Send {day}, or {in_week(day, 0, weekday)} for that week's {WEEKDAYS[weekday]}.",
        )
    return day


def unreadable() -> DateError:
    return DateError(
        "unrecognized_date",
        "is not a date that this skill reads. Send YYYY-MM-DD, or a phrase such as "
        '"March 5 2024", "yesterday", "3 days ago", "last Friday", "end of next month", "三天前" or "上周五".',
    )
