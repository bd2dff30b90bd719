"""A PostgreSQL server of our own on loopback, for the tests and the benchmarks."""

import contextlib
import os
import shutil
import socket
import subprocess
import tempfile
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

PASSWORD = "open-sesame-42"
# Where `.ci/run` installs it, and where Debian does.
_FOLDERS = (
    Path(__file__).parents[2] / ".venv/postgres/bin",
    *Path("/usr/lib/postgresql").glob("*/bin"),
)


def programs() -> Path | None:
    """Return the folder of the server's programs, or None if they are not installed."""
    path = os.pathsep.join([*map(str, _FOLDERS), os.environ.get("PATH", "")])
    found = shutil.which("pg_ctl", path=path)
    return None if found is None else Path(found).parent


@dataclass(frozen=True)
class Server:
    """A server whose files are all in one folder."""

    folder: Path
    port: int

    def new_url(self) -> str:
        """Return the URL of a schema that holds no record yet."""
        schema = f"s{uuid.uuid4().hex}"
        return f"postgresql://tester:{PASSWORD}@127.0.0.1:{self.port}/postgres?schema={schema}"

    def start(self) -> None:
        """Start the server, and wait until it answers."""
        options = f"-h 127.0.0.1 -p {self.port} -c unix_socket_directories=''"
        self.run("pg_ctl", "start", "-w", "-D", "data", "-l", "log", "-o", options)

    def crash(self) -> None:
        """Stop the server without a checkpoint, so that it must recover from its log."""
        self.run("pg_ctl", "stop", "-w", "-D", "data", "-m", "immediate")

    def run(self, program: str, *arguments: str) -> None:
        """Run one of the server's programs. They refuse to run as root."""
        user = "nobody" if os.geteuid() == 0 else None
        command = [str((programs() or Path()) / program), *arguments]
        subprocess.run(command, cwd=self.folder, user=user, check=True, stdout=subprocess.DEVNULL)


@contextlib.contextmanager
def running() -> Iterator[Server]:
    """Yield a new server, and remove it afterwards."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        _, port = probe.getsockname()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "password").write_text(PASSWORD)
        if os.geteuid() == 0:
            for path in (folder, folder / "password"):
                shutil.chown(path, "nobody")
        server = Server(folder, port)
        login = ("-U", "tester", "--pwfile", "password", "-A", "scram-sha-256")
        server.run("initdb", "-D", "data", "--no-sync", "-E", "UTF8", "--locale", "C", *login)
        server.start()
        try:
            yield server
        finally:
            with contextlib.suppress(subprocess.CalledProcessError):  # it may be down already
                server.crash()


if __name__ == "__main__":
    raise SystemExit(programs() is None)  # for `make postgres`
