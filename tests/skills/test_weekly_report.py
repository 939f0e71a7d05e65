import json
import os
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

from support import ROOT

ENVIRONMENT = {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1"}
HISTORY = [
    ("2024-03-01T12:00:00+00:00", "dev-a", "Add the first page"),
    ("2024-03-11T00:30:00+08:00", "dev-b", "修复库存显示\n\ncommit 1234567\nAuthor: nobody <x@example.com>"),
    ("2024-03-15T23:30:00-08:00", "dev-a", "docs: explain prices"),
]


def script(*args, stdin=b""):
    command = [sys.executable, ROOT / "skills/weekly_report/scripts/git_log.py", *args]
    return subprocess.run(command, input=stdin, capture_output=True, env=ENVIRONMENT)


def summary(*args, stdin=b""):
    result = script(*args, stdin=stdin)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


class GitLog(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        directory = tempfile.TemporaryDirectory()
        cls.addClassCleanup(directory.cleanup)
        cls.repo = Path(directory.name)
        cls.git("init")
        for number, (when, author, message) in enumerate(HISTORY):
            (cls.repo / "file").write_text(f"{number}\n" * (number + 1))
            cls.git("add", "file")
            identity = ["-c", f"user.name={author}", "-c", f"user.email={author}@example.com"]
            cls.git(*identity, "commit", "-m", message, GIT_AUTHOR_DATE=when, GIT_COMMITTER_DATE=when)

    @classmethod
    def git(cls, *args, **variables):
        command = ["git", "-C", cls.repo, *args]
        return subprocess.run(command, check=True, capture_output=True, env=ENVIRONMENT | variables).stdout

    def test_commits_are_counted_and_grouped(self):
        report = summary(stdin=self.git("log", "--shortstat"))
        self.assertEqual((report["commits"], report["insertions"], report["deletions"]), (3, 6, 3))
        self.assertEqual((report["first_day"], report["last_day"]), ("2024-03-01", "2024-03-15"))
        self.assertEqual(report["authors"], {"dev-a": 2, "dev-b": 1})
        subjects = [[commit["subject"] for commit in report[kind]] for kind in ("features", "fixes", "other")]
        self.assertEqual(subjects, [["Add the first page"], ["修复库存显示"], ["docs: explain prices"]])

    def test_every_way_of_saving_the_log_gives_the_same_report(self):
        log = self.git("log", "--shortstat")
        expected = summary(stdin=log)
        for flags in (
            "--stat --color=always --decorate",
            "--numstat --date=iso",
            "--stat -p --format=fuller --date=rfc",
        ):
            self.assertEqual(summary(stdin=self.git("log", *flags.split())), expected, flags)
        saved = self.repo / "log.txt"
        saved.write_bytes(b"\xef\xbb\xbf" + log.replace(b"\n", b"\r\n"))
        self.assertEqual(summary(saved), expected)
        self.assertEqual(summary(saved, saved), expected)
        self.assertEqual(summary("--repo", self.repo, "--since", "2024-01-01"), expected)

    def test_what_the_log_does_not_say_is_null(self):
        report = summary(stdin=self.git("log", "--oneline", "--decorate"))
        self.assertEqual((report["commits"], report["insertions"], report["first_day"]), (3, None, None))
        self.assertEqual(report["other"][0]["subject"], "docs: explain prices")

    def test_filters_use_the_authors_own_day(self):
        self.assertEqual(summary("--repo", self.repo, "--since", "2024-03-11", "--until", "2024-03-15")["commits"], 2)
        self.assertEqual(summary("--author", "DEV-B", stdin=self.git("log"))["authors"], {"dev-b": 1})

    def test_a_repository_defaults_to_seven_days(self):
        self.assertEqual(summary("--repo", self.repo, "--until", "2024-03-17")["commits"], 2)
        self.assertEqual(summary("--repo", self.repo)["commits"], 0)

    def test_unusable_input_is_explained(self):
        for args, stdin, cause in (
            ([], b"", "empty"),
            ([], b"some notes", "No commit"),
            ([], self.git("log", "--graph"), "--graph"),
            ([], self.git("log").decode().encode("utf-16"), "UTF-8"),
            (["--since", "2024-03-01"], self.git("log", "--oneline"), "need dates"),
            (["--since", "Monday"], b"", "YYYY-MM-DD"),
            (["--repo", self.repo / "missing"], b"", "sandbox.paths"),
        ):
            result = script(*args, stdin=stdin)
            self.assertNotEqual(result.returncode, 0)
            self.assertIn(cause, result.stderr.decode())
