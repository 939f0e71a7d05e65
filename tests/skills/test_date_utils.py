import random
import unittest
from datetime import date, datetime, timedelta, timezone

from support import load

skill = load("skills/date_utils")
WEDNESDAY = "2024-03-13"

READINGS = {
    "2024-03-05": [
        "2024-03-05", "2024/3/5", "2024.03.05", "20240305", "２０２４－０３－０５", ' "2024-03-05" ', "2024-W10-2",
        "2024-03-05T23:30:00-08:00", "2024-03-05 09:15", "March 5, 2024", "Mar. 5th 2024", "5 March 2024", "March 5",
        "the 5th of March", "05-Mar-2024", "Tuesday, March 5, 2024", "first Tuesday of March", "5th of this month",
        "a week and a day ago", "March 5 at 3pm", "2024年3月5日", "二〇二四年三月五号", "3月5号",
        "今年 3 月 5 日", "本月5号",
        "2024年3月5日（星期二）", "3月第一个周二", "上周二下午3点", "5号", "八天前",
    ],
    "2024-03-08": [
        "last Friday", "LAST  FRI", "this past Friday", "Friday last week", "上周五", "上个星期五", "上禮拜五",
    ],
    "2024-03-10": ["3 days ago", "three days ago", "三天前", "3天以前", "大前天", "上周日", "上星期天"],
    "2024-03-11": [
        "the day before yesterday", "last Monday", "this Monday", "start of the week", "前天", "两天前", "本周一",
    ],
    "2024-03-12": ["yesterday", "yesterday morning", "last night", "昨天", "昨晚", "昨天晚上"],
    "2024-03-13": ["today", "now", "Wednesday", "今天", "现在"],
    "2024-03-15": ["Friday", "on Friday", "next Friday", "in 2 days", "day after tomorrow", "周五", "後天", "过两天"],
    "2024-03-20": ["next Wednesday", "in a week", "a week from today", "下周三", "一周后", "一个星期之后"],
    "2024-03-22": ["Friday next week", "next week's Friday", "下周五", "下周周五"],
    "2024-03-06": ["last Wednesday"],
    "2024-03-04": ["Monday last week", "上周一"],
    "2024-03-01": ["上上周五", "beginning of March", "月初", "Friday before March 5"],
    "2024-03-28": ["two weeks from tomorrow", "十五天后", "2024-03-25后三天"],
    "2024-03-31": ["end of the month", "last Sunday of March 2024", "月底", "3月最后一个周日"],
    "2024-02-29": [
        "end of last month", "1 month after January 31", "29/02/2024", "02/29/2024", "上个月底", "上月最后一天",
    ],
    "2024-03-18": ["2024-03-15的3天后", "2024-03-15 3天后", "2024–03–15 + 3 days", "+5 days", "3月18日10:30:00"],
    "2024-03-14": ["明天3点", "2024-03-21 minus one week", "Thu, 14 Mar 2024 10:00:00"],
    "2025-09-13": ["一年半后"],
    "2024-02-02": ["02/02/2024"],
    "2024-04-03": ["in twenty-one days", "二十一天后", "下个月3号"],
    "2024-06-26": ["in one hundred and five days", "一百零五天后"],
    "2024-08-10": ["in 150 days", "一百五十天后", "一百五天后"],
    "2026-12-08": ["in 1,000 days", "一千天后"],
    "2024-09-13": ["in 6 months", "半年后", "六个月后"],
    "2024-09-28": ["国庆节前三天"],
    "2024-12-25": ["Christmas", "圣诞节"],
    "2023-03-13": ["a year ago", "March 13 last year", "去年今天", "一年前"],
    "2023-12-31": ["end of last year", "New Year’s Eve 2023", "去年年底", "去年底"],
}  # fmt: skip

REFUSALS = {
    "ambiguous_date": ["01/02/2024", "1.2.24", "3/5", "next week", "March 2024", "2024", "Monday, March 5, 2024",
                       "上周", "下个月", "三四天前", "24年3月5日", "2024年3月5日周一", "周末"],
    "invalid_date": ["2023-02-29", "2024-13-01", "0000-01-01", "2024-W54-1", "February 30", "fifth Monday of March",
                     "in 99999999999999 days", "9000 years ago", "2月30日", "13/13/2024"],
    "unrecognized_date": ["", "soon", "a few days ago", "in 3 business days", "农历八月十五", "几天前", "十十天前",
                          "twenty-one days", "2024-03-15 days", "1 2天前"],
}  # fmt: skip


def call(operation, text, settings=None, **more):
    params = {"operation": operation, "date": text, "today": WEDNESDAY, **more}
    return skill.run(params, {"settings": settings or {}})


class DateUtils(unittest.TestCase):
    def test_phrases_name_their_day(self):
        for expected, phrases in READINGS.items():
            for phrase in phrases:
                with self.subTest(phrase):
                    answer = call("parse", phrase)
                    self.assertEqual(answer.get("date"), expected, answer)

    def test_anything_but_one_day_is_refused_with_advice(self):
        for code, phrases in REFUSALS.items():
            for phrase in phrases:
                with self.subTest(phrase):
                    answer = call("parse", phrase)
                    self.assertEqual(answer.get("code"), code, answer)
                    self.assertRegex(answer["error"], "^`date` .*(Send|Ask) ")

    def test_an_ambiguous_date_offers_both_readings(self):
        self.assertRegex(call("parse", "01/02/2024")["error"], "2024-01-02 if the month .* 2024-02-01 if the day")

    def test_on_a_saturday_the_two_last_fridays_differ(self):
        self.assertEqual(call("parse", "last Friday", today="2024-03-16")["date"], "2024-03-15")
        self.assertEqual(call("parse", "上周五", today="2024-03-16")["date"], "2024-03-08")

    def test_a_difference_is_signed_and_counts_leap_days(self):
        self.assertEqual(call("difference", "2024-01-01", other_date="2024-03-01")["days"], 60)
        self.assertEqual(call("difference", "明天", other_date="yesterday")["days"], -2)
        self.assertIn("other_date", call("difference", "today")["error"])
        self.assertIn("`other_date`", call("difference", "today", other_date="soon")["error"])

    def test_a_weekday_is_named_in_both_languages(self):
        answer = call("weekday", "2024-02-29")
        self.assertEqual((answer["weekday"], answer["weekday_zh"], answer["iso_weekday"]), ("Thursday", "星期四", 4))

    def test_the_time_zone_decides_the_day(self):
        instant = "2024-03-05T20:00:00Z"
        for zone in ("Asia/Shanghai", "+08:00", "UTC+8"):
            self.assertEqual(call("parse", instant, timezone=zone)["date"], "2024-03-06")
        self.assertEqual(call("parse", instant, {"timezone": "+08:00"})["date"], "2024-03-06")
        self.assertEqual(call("parse", instant, {"timezone": "+08:00"}, timezone="UTC")["date"], "2024-03-05")
        for zone in ("Mars/Base", "../x", "Asia"):
            self.assertEqual(call("parse", "today", timezone=zone)["code"], "unknown_timezone")

    def test_without_a_reference_day_the_clock_is_used(self):
        for hours in (14, -12):
            zone = timezone(timedelta(hours=hours))
            before = datetime.now(zone).date()
            answer = call("parse", "today", today="", timezone=f"{hours:+}")
            self.assertIn(answer["date"], (str(before), str(datetime.now(zone).date())))

    def test_any_day_reads_back_from_every_spelling(self):
        rng = random.Random(1)
        for _ in range(300):
            day = date(1900, 1, 1) + timedelta(days=rng.randrange(70000))
            ago = (date.fromisoformat(WEDNESDAY) - day).days
            for text in (
                f"{day:%A, %B %d, %Y}",
                f"{day:%d %b %Y}",
                f"{day:%G-W%V-%u}",
                f"{day.year}年{day.month}月{day.day}日",
                f"{ago} days ago" if ago > 0 else f"{-ago}天后",
            ):
                self.assertEqual(call("parse", text).get("date"), str(day), text)

    def test_no_jumble_of_words_raises(self):
        rng = random.Random(2)
        phrases = [phrase for group in (*READINGS.values(), *REFUSALS.values()) for phrase in group]
        pieces = [piece for phrase in phrases for piece in (phrase.split() if phrase.isascii() else phrase)]
        for _ in range(5000):
            text = rng.choice(["", " "]).join(rng.choices(pieces, k=rng.randint(1, 5)))
            answer = call("parse", text, today=rng.choice([WEDNESDAY, "0001-01-01", "9999-12-31"]))
            self.assertTrue("date" in answer or "error" in answer, text)
