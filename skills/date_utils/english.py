"""English phrases, in lower case."""

from __future__ import annotations

import re
from collections.abc import Callable
from datetime import date

import days
from days import DateError, Rule

MONTHS = "january february march april may june july august september october november december".split()
SMALL = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen "
    "seventeen eighteen nineteen"
).split()
TENS = "twenty thirty forty fifty sixty seventy eighty ninety".split()

MONTH_NUMBERS = {form: n for n, name in enumerate(MONTHS, 1) for form in (name, name[:3])} | {"sept": 9}
WEEKDAY_NUMBERS = {form.lower(): n for n, name in enumerate(days.WEEKDAYS) for form in (name, name[:3])}
WEEKDAY_NUMBERS |= {"tues": 1, "weds": 2, "thur": 3, "thurs": 3}
NUMBERS = {word: n for n, word in enumerate(SMALL)} | {word: n * 10 for n, word in enumerate(TENS, 2)} | {"a": 1}
NAMED_DAYS = {"today": 0, "now": 0, "tonight": 0, "yesterday": -1, "last night": -1, "tomorrow": 1}
STEPS = {"this": 0, "current": 0, "last": -1, "previous": -1, "past": -1, "next": 1, "coming": 1}
POSITIONS = {"first": 1, "second": 2, "third": 3, "fourth": 4, "fifth": 5, "last": -1}
POSITIONS |= {"1st": 1, "2nd": 2, "3rd": 3, "4th": 4, "5th": 5}
FIXED_DAYS = {"new year's day": (1, 1), "new year's eve": (12, 31), "christmas eve": (12, 24)}
FIXED_DAYS |= {"christmas": (12, 25), "christmas day": (12, 25)}
UNITS = {"day": (1, "day"), "week": (1, "week"), "fortnight": (2, "week"), "month": (1, "month")}
UNITS |= {"quarter": (3, "month"), "year": (1, "year"), "decade": (10, "year")}

MONTH = f"({'|'.join(MONTH_NUMBERS)})"
WEEKDAY = f"({'|'.join(WEEKDAY_NUMBERS)})"
STEP = f"({'|'.join(STEPS)})"
DAY = r"(\d\d?)(?:st|nd|rd|th)?"
YEAR = r"(?:[ -](?:of )?(\d{4}|(?:this|last|next) year))?"
BELOW_100 = rf"(?:(?:{'|'.join(TENS)})(?:[ -](?:{'|'.join(SMALL[1:10])}))?|{'|'.join(SMALL)})"
COUNT = rf"(?:\d+|(?:a|{BELOW_100}) hundred(?: (?:and )?{BELOW_100})?|{BELOW_100}|a)"
UNIT = f"(?:{'|'.join(UNITS)})"
SPAN = rf"({COUNT} {UNIT}s?(?: (?:and )?{COUNT} {UNIT}s?)*)"
TIME_OF_DAY = r" (?:morning|afternoon|evening|night|(?:at )?(?:noon|\d\d?(?::\d\d)? ?[ap]m|\d\d?:\d\d(?::\d\d)?))"


def read(text: str, today: date, read_any: Callable[[str], date]) -> date | None:
    """`read_any` reads the date inside a phrase such as "3 days after 2024-03-15"."""
    # Commas and the dots of abbreviations carry no meaning here, nor does "the".
    text = re.sub(r"(?<=\d),(?=\d{3}\b)|(?<=[a-z])\.", "", text).replace(",", " ").replace("\u2019", "'")
    text = " ".join(word for word in text.split() if word != "the").removeprefix("on ")

    def year_of(year: str | None) -> int:
        return int(year) if year and year.isdigit() else today.year + STEPS[(year or "this").split()[0]]

    def named(month: str, day: str, year: str | None) -> date:
        return days.day_of(year_of(year), MONTH_NUMBERS[month], int(day))

    def period(words: str) -> tuple[date, str]:
        """A day inside a week, month or year, and which of the three it is."""
        if match := re.fullmatch(rf"(?:{STEP} )?(week|month|year)", words):
            return days.shift(today, STEPS[match[1] or "this"], match[2]), match[2]
        if match := re.fullmatch(MONTH + YEAR, words):
            return named(match[1], "1", match[2]), "month"
        if re.fullmatch(r"\d{4}", words):
            return days.day_of(int(words), 1, 1), "year"
        raise days.unreadable()

    def month_of(words: str) -> date:
        inside, unit = period(words)
        if unit != "month":
            raise days.unreadable()
        return inside

    def stepped(step: str | None, name: str) -> date:
        direction, weekday = STEPS[step or "this"], WEEKDAY_NUMBERS[name]
        return days.nearest(today, weekday, direction) if direction else days.in_week(today, 0, weekday)

    def in_week(step: str, name: str) -> date:
        return days.in_week(today, STEPS[step], WEEKDAY_NUMBERS[name])

    def sign(word: str) -> int:
        return -1 if word in ("before", "ago", "earlier", "back", "-", "minus") else 1

    rules: list[Rule] = [
        (f"({'|'.join(NAMED_DAYS)})", lambda name: days.shift(today, NAMED_DAYS[name], "day")),
        ("this (?:morning|afternoon|evening)", lambda: today),
        (f"({'|'.join(FIXED_DAYS)}){YEAR}", lambda name, year: days.day_of(year_of(year), *FIXED_DAYS[name])),
        (f"{MONTH} {DAY}{YEAR}", named),
        (f"{DAY}[ -](?:of )?{MONTH}{YEAR}", lambda day, month, year: named(month, day, year)),
        (rf"(\d{{4}})[ -]{MONTH}[ -]{DAY}", lambda year, month, day: named(month, day, year)),
        (f"(?:(?:this (?=past|coming))?{STEP} )?{WEEKDAY}", stepped),
        (f"{STEP} week(?:'s| on)? {WEEKDAY}", in_week),
        (f"{WEEKDAY} (?:of )?{STEP} week", lambda name, step: in_week(step, name)),
        (f"in {SPAN}(?:'? time)?", lambda span: _move(today, span, 1)),
        (f"{SPAN} (ago|earlier|back|later|hence)", lambda span, word: _move(today, span, sign(word))),
        (f"{SPAN} (before|after|from) (.+)", lambda span, word, start: _move(read_any(start), span, sign(word))),
        (
            f"(?:(.+?) )?([+-]|plus|minus) ?{SPAN}",
            lambda start, word, span: _move(read_any(start or "today"), span, sign(word)),
        ),
        ("day (before|after) (.+)", lambda word, start: days.shift(read_any(start), sign(word), "day")),
        (
            f"(?:first )?{WEEKDAY} (before|after) (.+)",
            lambda name, word, start: days.nearest(read_any(start), WEEKDAY_NUMBERS[name], sign(word)),
        ),
        ("(?:start|beginning|first day|first) of (.+)", lambda words: days.edge(*period(words), last=False)),
        ("(?:end|last day) of (.+)", lambda words: days.edge(*period(words), last=True)),
        (
            f"({'|'.join(POSITIONS)}) {WEEKDAY} (?:of|in) (.+)",
            lambda nth, name, words: days.nth_weekday(month_of(words), POSITIONS[nth], WEEKDAY_NUMBERS[name]),
        ),
        (f"{DAY} of (.+)", lambda day, words: days.day_of(*month_of(words).timetuple()[:2], int(day))),
        (f"(.+?){TIME_OF_DAY}", read_any),
        (f"{WEEKDAY} (.+)", lambda name, rest: days.on_weekday(read_any(rest), WEEKDAY_NUMBERS[name])),
        (rf"(?:{STEP} )?(?:week|weekend|month|quarter|year)|{MONTH}{YEAR}|\d{{4}}(?:[-/]\d\d?)?", _period),
        (r".*\b(?:business|working|work) ?days?\b.*", _working_days),
    ]
    return days.first_match(rules, text)


def _move(start: date, span: str, direction: int) -> date:
    for words, name in re.findall(rf"\b({COUNT}) ({UNIT})", span):
        size, unit = UNITS[name]
        start = days.shift(start, direction * size * _count(words), unit)
    return start


def _count(words: str) -> int:
    if words.isdigit():
        return int(words)
    total = 0
    for word in re.split("[ -]", words.replace(" and ", " ")):
        total = total * 100 if word == "hundred" else total + NUMBERS[word]
    return total


def _period(*_: str) -> date:
    raise DateError(
        "ambiguous_date",
        'covers several days. Send one of them, such as "Friday next week", "end of last month" or 2024-03-01.',
    )


def _working_days() -> date:
    raise DateError("unrecognized_date", "depends on a holiday calendar, which this skill lacks. Send calendar days.")
