"""Lets a script import from further virtual environments, and keeps it from importing a caller's files by accident.

Python imports a module of this name at its start, so this also holds for each Python that a script starts.
"""

import importlib.machinery
import os
import site
import sys


def add_environments() -> None:
    # Another version of Python finds no such directory, and so gets no packages that were not built for it.
    threading = "t" if "t" in sys.abiflags else ""
    packages = f"lib/python{sys.version_info[0]}.{sys.version_info[1]}{threading}/site-packages"
    environments = os.environ.get("SKILL_VENVS", "").split(os.pathsep)
    # What happens to be installed on the machine comes after what was asked for.
    is_on_machine = not any(os.path.realpath(sys.prefix) == os.path.realpath(it) for it in environments)
    last = [path for path in sys.path if is_on_machine and path in site.getsitepackages()]
    sys.path[:] = [path for path in sys.path if path not in last]
    for environment in environments:
        directory = os.path.join(environment, packages)
        if environment and directory not in sys.path and os.path.isdir(directory):
            site.addsitedir(directory)
    sys.path.extend(last)


class ReplaceCurrentDirectory:
    """Puts the skill's own directory in the place that `python -c` and `python -m` give its copy on the path.

    Python adds that entry only after this module has run, so this waits as a finder for the next import.
    """

    def __init__(self, entry: str, original: str) -> None:
        self.entry, self.original, self.is_done = entry, original, False

    def find_spec(self, *_: object) -> None:
        if not self.is_done and self.entry in sys.path:
            sys.path[sys.path.index(self.entry)] = self.original
            self.is_done = True


def guard_imports(work_dir: str, skill_dir: str) -> None:
    def original_of(path: str) -> str:
        """The place in the skill that a path in the working directory is the copy of, or else an empty string."""
        path = os.path.abspath(path)
        return skill_dir + path[len(work_dir) :] if (path + os.sep).startswith(work_dir + os.sep) else ""

    def find_in_original(entry: str) -> importlib.machinery.FileFinder:
        original = original_of(entry)
        if original == skill_dir or not os.path.isdir(original):
            raise ImportError
        if not any(name.endswith(".py") for name in os.listdir(original)):
            raise ImportError
        source = (importlib.machinery.SourceFileLoader, importlib.machinery.SOURCE_SUFFIXES)
        compiled = (importlib.machinery.ExtensionFileLoader, importlib.machinery.EXTENSION_SUFFIXES)
        return importlib.machinery.FileFinder(original, compiled, source)

    main, command = sys.argv[0], getattr(sys, "orig_argv", [sys.executable, *sys.argv])
    if main in ("-m", "-c", "-", ""):
        # A test runner is started in order to run the code in the current directory.
        if main == "-m" and command[-len(sys.argv)] in ("unittest", "pytest", "doctest"):
            return
        if os.path.isdir(original_of(".")):
            sys.meta_path.insert(0, ReplaceCurrentDirectory(os.getcwd() if main == "-m" else "", original_of(".")))
    elif original_of(main):
        if not os.path.islink(main) or os.readlink(main) != original_of(main):
            return
        # Many scripts put the directory of `__file__` on the path, and Python leaves a link's own path there.
        os.execv(sys.executable, [sys.executable, *command[1 : -len(sys.argv)], original_of(main), *sys.argv[1:]])
    # This covers `sys.path.insert(0, "scripts")` and `PYTHONPATH=scripts`.
    sys.path_hooks.insert(0, find_in_original)
    sys.path_importer_cache.clear()


if "SKILL_VENVS" in os.environ:
    add_environments()
if "SKILL_GUARDED_DIR" in os.environ:
    guard_imports(os.environ["SKILL_GUARDED_DIR"], os.environ.get("SKILL_DIR", ""))
