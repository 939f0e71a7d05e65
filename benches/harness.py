"""Starts and stops what a benchmark measures, all on loopback, and prints its table."""

import json
import os
import platform
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

HERE = Path(__file__).resolve().parent
DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class BenchmarkError(Exception):
    """The run proves nothing, so no figure is printed."""


def run(main: Callable[[], None]) -> None:
    # SIGTERM then unwinds like Ctrl-C, and every server is stopped on the way out.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    try:
        main()
    except BenchmarkError as error:
        sys.exit(f"error: {error}")


def output(*command: str | Path, **options: Any) -> str:
    try:
        result = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    except FileNotFoundError:
        raise BenchmarkError(f"{command[0]} was not found; build or install it first") from None
    if result.returncode != 0:
        raise BenchmarkError(f"{command[0]} failed: {result.stderr or result.stdout}")
    return str(result.stdout).strip()


def machine_cpu_seconds() -> float:
    """How long all the cores together have been at work."""
    times = psutil.cpu_times()
    return float(times.user + times.nice + times.system + times.irq + times.softirq)


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


@contextmanager
def scratch(parent: Path) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="skillgate-bench-", dir=parent) as directory:
        yield Path(directory).resolve()


@dataclass
class Server:
    process: psutil.Popen
    url: str
    log: Path

    def request(self, path: str, body: object = None, headers: Mapping[str, str] | None = None) -> Any:
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self.url + path, data, {"Content-Type": "application/json", **(headers or {})})
        with DIRECT.open(request, timeout=30) as reply:
            return json.load(reply) if reply.headers.get_content_type() == "application/json" else None

    def wait(self, what: str, condition: Callable[[], object], seconds: float = 300) -> None:
        deadline = time.monotonic() + seconds
        while self.process.poll() is None and time.monotonic() < deadline:
            with suppress(OSError):
                if condition():
                    return
            time.sleep(0.02)
        raise BenchmarkError(f"gave up waiting for {what}. The server's log ends:\n{self.log.read_text()[-2000:]}")

    def total(self, measure: Callable[[psutil.Process], float]) -> float:
        """A measure summed over the server and all its descendants."""
        total = 0.0
        for process in (self.process, *self.process.children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                total += measure(process)
        return total

    def rss_mb(self) -> float:
        return self.total(lambda process: process.memory_info().rss) / 1e6

    def pss_mb(self) -> float:
        """Counts a page that several processes share only once. Reading it is slow, and needs Linux."""
        return self.total(lambda process: getattr(process.memory_full_info(), "pss", 0)) / 1e6

    def status_mb(self, field: str) -> float:
        """A size of the server alone, such as `VmHWM` for its peak RSS. It needs Linux."""
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(status.split(f"{field}:")[1].split()[0]) * 1024 / 1e6

    def cpu_seconds(self) -> float:
        """User and system time, with that of children that have ended."""
        return self.total(lambda process: sum(process.cpu_times()[:4]))

    def settle(self) -> None:
        """Waits for what a first start leaves to the background, such as storing each skill's revision."""

        def is_quiet() -> bool:
            before = self.cpu_seconds()
            time.sleep(1)
            return self.cpu_seconds() - before < 0.15

        self.wait("the server to fall quiet", is_quiet)


@contextmanager
def serve(command: Sequence[str | Path], port: int, directory: Path, variables: Mapping[str, str]) -> Iterator[Server]:
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("SKILLGATE_")}
    log = directory / "server.log"
    with log.open("w") as file:
        process = psutil.Popen(
            command, cwd=directory, env={**inherited, **variables}, stdout=file, stderr=file, start_new_session=True
        )
    try:
        yield Server(process, f"http://127.0.0.1:{port}", log)
    finally:
        with suppress(psutil.NoSuchProcess):
            process.terminate()
        try:
            process.wait(30)
        except psutil.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()


@contextmanager
def gateway(binary: Path, directory: Path, settings: Mapping[str, object]) -> Iterator[Server]:
    """A gateway that is ready, with its state in `directory`/.skillgate."""
    port, config = free_port(), directory / "skillgate.yaml"
    config.write_text(json.dumps({"listen": f"127.0.0.1:{port}", **settings}))
    # The workers run on the same Python as the baseline.
    variables = {"SKILLGATE_WORKERS_PYTHON": sys.executable}
    with serve([binary, "serve", "--config", config], port, directory, variables) as server:
        server.wait("/readyz", lambda: server.request("/readyz") or True)
        yield server


@dataclass
class Postgres:
    programs: Path
    port: int

    def url(self, database: str) -> str:
        return f"postgres://postgres@127.0.0.1:{self.port}/{database}?sslmode=disable"

    def sql(self, database: str, statement: str) -> str:
        return output(self.programs / "psql", "-XAtq", self.url(database), "-c", statement)

    def reset(self, database: str = "bench") -> str:
        """The URL of an empty database. The checkpoint keeps one run's writes from slowing the next."""
        drop = f"DROP DATABASE IF EXISTS {database} WITH (FORCE)"
        for statement in (drop, f"CREATE DATABASE {database}", "CHECKPOINT"):
            self.sql("postgres", statement)
        return self.url(database)


@contextmanager
def postgres(parent: Path) -> Iterator[Postgres]:
    """A throwaway server with the default settings, so every commit waits for the disk."""
    debian = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"), key=lambda path: float(path.parts[-3]))
    initdb = shutil.which("initdb") or (debian[-1] if debian else None)
    if initdb is None:
        raise BenchmarkError("Postgres is not installed; install it, or choose only SQLite cases")
    server = Postgres(Path(initdb).resolve().parent, free_port())
    with scratch(parent) as directory:
        options: dict[str, Any] = {"cwd": directory}
        # Postgres refuses to run as root.
        if os.geteuid() == 0:
            shutil.chown(directory, "nobody")
            options["user"] = "nobody"
        output(initdb, "-D", "data", "-U", "postgres", "-A", "trust", "-E", "UTF8", "--no-locale", "-N", **options)
        control = [str(server.programs / "pg_ctl"), "-D", "data", "-l", "log", "-w"]
        try:
            output(*control, "-o", f"-h 127.0.0.1 -p {server.port} -k ''", "start", **options)
            yield server
        finally:
            subprocess.run([*control, "-m", "immediate", "stop"], capture_output=True, check=False, **options)


def print_table(binary: Path, note: str, header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    machine = f"{os.cpu_count()} cores ({platform.machine()}), {platform.system()} {platform.release()}"
    print(f"{output(binary, '--version')}, Python {platform.python_version()}, {machine}. {note}\n")
    for cells in (header, ["---"] + ["--:"] * (len(header) - 1), *rows):
        print(f"| {' | '.join(cells)} |")


def binary_path(text: str) -> Path:
    return Path(shutil.which(text) or text).resolve()


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)
