"""Dates written in digits."""

from __future__ import annotations

from datetime import date, datetime, timedelta, timezone, tzinfo

from days import DateError, Rule, day_of, first_match

OFFSET = r"([+-])([01]?\d|2[0-3])(?::?([0-5]\d))?"
CLOCK = r"([01]?\d|2[0-3]):([0-5]\d)(?::[0-6]\d(?:[.,]\d+)?)?"
YEAR_FIRST = r"(\d{4})[-/.](\d\d?)[-/.](\d\d?)"


def fixed_zone(sign: str, hours: str, minutes: str | None) -> tzinfo:
    return timezone(int(f"{sign}1") * timedelta(hours=int(hours), minutes=int(minutes or 0)))


def read(text: str, zone: tzinfo | None) -> date | None:
    """A timestamp that states its offset is moved to `zone`, if there is one."""

    def timestamp(year: str, month: str, day: str, hour: str, minute: str, utc: str | None, *offset: str) -> date:
        written = _year_first(year, month, day)
        if zone is None or not (utc or offset[0]):
            return written
        source = timezone.utc if utc else fixed_zone(*offset)
        return datetime(*written.timetuple()[:3], int(hour), int(minute), tzinfo=source).astimezone(zone).date()

    rules: list[Rule] = [
        (YEAR_FIRST, _year_first),
        (r"(\d{4})(\d\d)(\d\d)", _year_first),
        (rf"{YEAR_FIRST}[t ]{CLOCK} ?(?:(z|utc|gmt)|{OFFSET})?", timestamp),
        (r"(\d{4})-?w(\d\d)-?([1-7])", _week_date),
        (r"(\d\d?)[-/.](\d\d?)[-/.](\d{4})", _year_last),
        (r"\d\d?[-/.]\d\d?(?:[-/.]\d\d?)?", _short),
    ]
    return first_match(rules, text)


def _year_first(year: str, month: str, day: str) -> date:
    return day_of(int(year), int(month), int(day))


def _week_date(year: str, week: str, weekday: str) -> date:
    try:
        return date.fromisocalendar(int(year), int(week), int(weekday))
    except ValueError:
        raise DateError("invalid_date", f"does not exist: {year} has no week {week}. Send YYYY-MM-DD.") from None


def _year_last(first: str, second: str, year: str) -> date:
    low, high = sorted((int(first), int(second)))
    if 0 < low < high <= 12:
        raise DateError(
            "ambiguous_date",
            f"could be read two ways. Send {_year_first(year, first, second)} if the month comes first, "
            f"or {_year_first(year, second, first)} if the day does.",
        )
    return day_of(int(year), low, high)


def _short() -> date:
    raise DateError("ambiguous_date", "does not show which number is the year, month or day. Send YYYY-MM-DD.")
