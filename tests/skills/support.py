"""Loads a sample skill's module as its worker would: with its own directory and its library on the path."""

import importlib.util
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
# A __pycache__ has no place in a skill's directory.
sys.dont_write_bytecode = True


def load(directory):
    spec = importlib.util.spec_from_file_location(directory.replace("/", "_"), ROOT / directory / "run.py")
    module = importlib.util.module_from_spec(spec)
    sys.path[:0] = [str(ROOT / directory), str(ROOT / "skills/shop")]
    try:
        spec.loader.exec_module(module)
    finally:
        del sys.path[:2]
    return module
