"""Lets a script import from further virtual environments, after the one that runs it.

Python imports a module of this name at its start, so this also holds for each Python that a script starts.
"""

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


add_environments()
