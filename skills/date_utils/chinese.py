"""Chinese phrases, in simplified or traditional characters."""

from __future__ import annotations

import re
from collections.abc import Callable
from datetime import date

import days
from days import DateError, Rule

PLAIN = str.maketrans(
    "週個後號禮這兩两〇國慶聖誕節勞動農曆陰點現過", "周个后号礼这二二零国庆圣诞节劳动农历阴点现过", " ,()的"
)
DIGITS = str.maketrans("零一二三四五六七八九", "0123456789")
PLACES = {"十": 10, "百": 100, "千": 1000}
NAMED = {"大前": -3, "前": -2, "昨": -1, "去": -1, "今": 0, "本": 0, "明": 1, "后": 2, "大后": 3}
FIXED_DAYS = {
    "元旦": (1, 1),
    "劳动节": (5, 1),
    "国庆": (10, 1),
    "国庆节": (10, 1),
    "圣诞": (12, 25),
    "圣诞节": (12, 25),
}
UNITS = {"天": "day", "日": "day", "周": "week", "星期": "week", "礼拜": "week", "月": "month", "年": "year"}

NUMBER = r"[\d零一二三四五六七八九十百千]+"
WEEK = "(?:周|星期|礼拜)"
WEEKDAY = "([一二三四五六日天1-7])"
STEP = "(上+|下+|这|本)一?个?"
YEAR = f"(?:({NUMBER}|大前|前|去|今|本|明|后|大后)年)"
MONTH = f"(?:{YEAR}?({NUMBER})|{STEP})月份?"
SPAN = f"({NUMBER})个?({'|'.join(UNITS)})"
DIRECTION = "[以之]?([前后])"
CLOCK = rf"(?:{NUMBER}点(?:半|{NUMBER}分?)?|\d\d?:\d\d(?::\d\d)?)"
TIME_OF_DAY = f"(?:凌晨|早上|上午|中午|下午|傍晚|晚上|夜里){CLOCK}?|(?<=[日号天]){CLOCK}"


def read(text: str, today: date, read_any: Callable[[str], date]) -> date | None:
    """`read_any` reads the date inside a phrase such as 国庆节前三天."""
    if text.isascii():
        return None

    def year_of(year: str | None) -> int:
        if year is None or year in NAMED:
            return today.year + NAMED[year or "今"]
        if (number := _number(year)) < 100:
            raise DateError("ambiguous_date", "does not say which century. Send the year with four digits.")
        return number

    def month_of(year: str | None, month: str | None, step: str | None) -> date:
        if month:
            return days.day_of(year_of(year), _number(month), 1)
        return days.shift(today, _steps(step), "month")

    def in_month(year: str | None, month: str | None, step: str | None, day: str) -> date:
        inside = month_of(year, month, step)
        return days.day_of(inside.year, inside.month, _number(day))

    def nth_weekday(year: str | None, month: str | None, step: str | None, nth: str | None, name: str) -> date:
        return days.nth_weekday(month_of(year, month, step), _number(nth) if nth else -1, _weekday(name))

    def move(start: str | None, count: str, unit: str, direction: str) -> date:
        sign = -1 if direction == "前" else 1
        return days.shift(read_any(start) if start else today, sign * _number(count), UNITS[unit])

    def half_years(years: str | None, direction: str) -> date:
        return move(None, str(12 * _number(years or "0") + 6), "月", direction)

    rules: list[Rule] = [
        ("(大前|前|昨|今|明|后|大后)[天日]", lambda name: days.shift(today, NAMED[name], "day")),
        ("([昨今明])[早晚]", lambda name: days.shift(today, NAMED[name], "day")),
        ("现在", lambda: today),
        (".*(?:农历|阴历|正月|腊月|春节|除夕|元宵|端午|中秋|工作日).*", _other_calendar),
        (
            f"(?:{STEP})?(?:{WEEK})?{WEEK}{WEEKDAY}",
            lambda step, name: days.in_week(today, _steps(step), _weekday(name)),
        ),
        (f"{MONTH}({NUMBER})[日号]?", in_month),
        (f"({NUMBER})[日号]", lambda day: in_month(None, None, None, day)),
        (f"{YEAR}?({'|'.join(FIXED_DAYS)})", lambda year, name: days.day_of(year_of(year), *FIXED_DAYS[name])),
        (f"(?:{MONTH}月?|月)(?:底|末|最后一天)", lambda *month: days.edge(month_of(*month), "month", last=True)),
        (f"(?:{MONTH}月?|月)(?:初|第一天)", lambda *month: days.edge(month_of(*month), "month", last=False)),
        (f"(?:{YEAR}年?|年)(?:底|末|最后一天)", lambda year: days.day_of(year_of(year), 12, 31)),
        (f"(?:{YEAR}年?|年)(?:初|第一天)", lambda year: days.day_of(year_of(year), 1, 1)),
        (f"{MONTH}(?:第([一二三四五1-5])|最后一)个{WEEK}{WEEKDAY}", nth_weekday),
        (f"{YEAR}今天", lambda year: days.shift(today, year_of(year) - today.year, "year")),
        (f"(?:半年|({NUMBER})年半){DIRECTION}", half_years),
        (f"再?过{SPAN}", lambda count, unit: move(None, count, unit, "后")),
        (f"(.+?)??[|]?{SPAN}{DIRECTION}", move),
        (f"(.+?){DIRECTION}{SPAN}", lambda start, direction, count, unit: move(start, count, unit, direction)),
        (f"(.+?)(?:{TIME_OF_DAY})", read_any),
        (f"(.+?){WEEK}{WEEKDAY}", lambda day, name: days.on_weekday(read_any(day), _weekday(name))),
        (f"(?:{STEP})?{WEEK}末?|{MONTH}|{YEAR}|[前后近]{SPAN}", _period),
    ]
    # Spaces and 的 carry no meaning, except where they keep two numbers apart.
    return days.first_match(rules, re.sub(r"(?<=\d)[ ,的]+(?=\d)", "|", text).translate(PLAIN))


def _number(text: str) -> int:
    """Reads 15, 十五, 一百零五, 一百五 (150) and 二零二四."""
    digits = text.translate(DIGITS)
    if digits.isdigit():
        # 三四天 is "three or four days", not 34.
        if not text.isascii() and (len(text) == 2 or re.search(r"\d", text)):
            raise DateError("ambiguous_date", "has no exact number. Send one, such as 三天前 or 2024年3月15日.")
        return int(digits)
    match = re.fullmatch(r"(?:(\d)千)?0?(?:(\d)百)?0?(?:(\d?)十)?(\d)?", digits)
    if not match:
        raise days.unreadable()
    thousands, hundreds, tens, last = match.groups()
    total = int(thousands or 0) * 1000 + int(hundreds or 0) * 100 + (0 if tens is None else int(tens or 1) * 10)
    return total + (int(last) * PLACES.get(digits[-2], 10) // 10 if last else 0)


def _steps(step: str | None) -> int:
    return step.count("下") - step.count("上") if step else 0


def _weekday(name: str) -> int:
    return 6 if name in "日天" else _number(name) - 1


def _period(*_: str) -> date:
    raise DateError(
        "ambiguous_date", "covers several days. Send one of them, such as 上周五, 下个月底 or 2024年3月1日."
    )


def _other_calendar() -> date:
    raise DateError(
        "unrecognized_date",
        "depends on the lunar or a holiday calendar, which this skill lacks. Send a Gregorian date, as YYYY-MM-DD.",
    )
