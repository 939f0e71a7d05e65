"""Reads what a docstring says of a function and of its parameters."""

from __future__ import annotations

import re

import docstring_parser

HEADINGS = "Notes?|Warnings?|Caution|Important"
# The parser drops these when they come after the parameters, although they may say that amounts are in cents. They are
# a section in Google's style or a Sphinx directive, a section in NumPy's style, and prose below Sphinx's fields.
REMARKS = [
    re.compile(rf"^(?:{HEADINGS}|\.\. (?:note|warning):):(.*(?:\n+[ \t]+.*)*)", re.MULTILINE),
    re.compile(rf"^(?:{HEADINGS})\n-{{3,}}\n((?:(?!.+\n-{{3,}}$).*\n?)*)", re.MULTILINE),
    re.compile(r"^:\w.*(?:\n[ \t]+.*)*\n\n(\w.*(?:\n\w.*)*)", re.MULTILINE),
]
# Examples for Python's prompt say nothing that a model could use.
EXAMPLE = re.compile(r"^\s*(?:```\w*\s+)?>>>", re.MULTILINE)


def read(text: str) -> tuple[str, dict[str, str]]:
    """Returns the function's description, and that of each parameter by its name."""
    try:
        docstring = docstring_parser.parse(text)
    except Exception:
        return without_examples(text), {}
    description = without_examples(docstring.description or "")
    for remark in (one_line(without_examples(found)) for pattern in REMARKS for found in pattern.findall(text)):
        if remark not in one_line(description):
            description += f"\n\n{remark}"
    parameters = {
        name.strip(" *\\"): one_line(parameter.description)
        for parameter in docstring.params
        if parameter.description
        for name in parameter.arg_name.split(",")
    }
    return description.strip(), parameters


def without_examples(text: str) -> str:
    return EXAMPLE.split(text)[0].strip()


def one_line(text: str) -> str:
    return " ".join(text.split())
