"""Day differences, weekdays and parsing."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Mapping
from datetime import date, datetime, timezone, tzinfo
from typing import Any
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

import chinese
import days
import english
import numeric
from days import DateError


def run(params: Mapping[str, str], context: Mapping[str, Any]) -> dict[str, object]:
    try:
        return _answer(params, params.get("timezone") or context["settings"].get("timezone"))
    except DateError as error:
        return {"success": False, "code": error.code, "error": str(error)}


def read(text: str, today: date, zone: tzinfo | None = None) -> date:
    """The one day that `text` names."""

    def read_any(phrase: str) -> date:
        day = (
            numeric.read(phrase, zone) or chinese.read(phrase, today, read_any) or english.read(phrase, today, read_any)
        )
        if day is None:
            raise days.unreadable()
        return day

    # NFKC turns the full-width digits and punctuation of Chinese keyboards into ASCII.
    plain = " ".join(unicodedata.normalize("NFKC", text).lower().replace("–", "-").split())
    try:
        return read_any(plain.strip("\"'“”.。?! "))
    except OverflowError:
        raise days.out_of_range() from None


def _answer(params: Mapping[str, str], zone_name: str | None) -> dict[str, object]:
    zone = _zone(zone_name) if zone_name else None
    today = datetime.now(zone or timezone.utc).date()

    def argument(name: str) -> date:
        try:
            return read(params[name], today, zone)
        except DateError as error:
            raise DateError(error.code, f'`{name}` "{params[name]}" {error}') from None

    if params.get("today"):
        today = argument("today")
    day = argument("date")

    if params["operation"] == "difference":
        if not params.get("other_date"):
            raise DateError("missing_date", '`difference` needs `other_date`. Send the day to count to, or "today".')
        other = argument("other_date")
        return {"days": (other - day).days, "date": str(day), "other_date": str(other), "today": str(today)}
    return {
        "date": str(day),
        "weekday": days.WEEKDAYS[day.weekday()],
        "weekday_zh": "星期" + "一二三四五六日"[day.weekday()],
        "iso_weekday": day.isoweekday(),
        "today": str(today),
    }


def _zone(name: str) -> tzinfo:
    name = name.strip()
    if name.upper() in ("UTC", "GMT", "Z"):
        return timezone.utc
    if match := re.fullmatch(f"(?:UTC|GMT)?{numeric.OFFSET}", name.upper()):
        return numeric.fixed_zone(*match.groups())
    try:
        return ZoneInfo(name)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise DateError(
            "unknown_timezone",
            f'`timezone` "{name}" is not known. Send a name such as Asia/Shanghai, or an offset such as +08:00.',
        ) from None
