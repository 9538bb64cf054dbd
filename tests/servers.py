"""Real database servers on loopback, for the tests and the benchmarks. Each keeps its files in a temporary folder."""

import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
import uuid
from pathlib import Path
from urllib.parse import quote

import sqlalchemy as sql

PASSWORD = "s3{cr}et@pw/x"
"""It holds what breaks a URL, and what breaks Optuna's str.format."""


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _program(name):
    folders = [
        os.environ["PATH"],
        "/usr/sbin",
        *map(str, sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True)),
    ]
    return shutil.which(name, path=os.pathsep.join(folders))


class Server:
    @classmethod
    def missing(cls):
        return next((f"{name} is not installed" for name in cls.programs if not _program(name)), None)

    def __enter__(self):
        self.port, self.folder = free_port(), Path(tempfile.mkdtemp(prefix="hptune-server-"))
        # A MariaDB server that starts deletes every temporary table in TMPDIR, including those of another server.
        self._options = {"cwd": self.folder, "env": os.environ | {"TMPDIR": str(self.folder)}}
        # No server runs as root.
        if os.geteuid() == 0:
            self._options["user"] = "nobody"
            shutil.chown(self.folder, "nobody")
        set_up = subprocess.run(self._set_up(), capture_output=True, text=True, **self._options)
        if set_up.returncode:
            raise RuntimeError(f"{set_up.args[0]} failed:\n{set_up.stdout}{set_up.stderr}")
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self.folder)

    def start(self):
        self._process = subprocess.Popen(
            self._command(), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, **self._options
        )
        deadline = time.monotonic() + 300
        while True:
            try:
                return self._execute("SELECT 1")
            except sql.exc.OperationalError:
                if self._process.poll() is not None or time.monotonic() > deadline:
                    raise
                time.sleep(0.1)

    def stop(self):
        """Without warning to any client."""
        self._process.send_signal(self.crash)
        self._process.wait(300)

    def _execute(self, statement):
        url = f"{self.driver}://tuner:{quote(PASSWORD, safe='')}@127.0.0.1:{self.port}/{self.first_database}"
        with sql.create_engine(url, isolation_level="AUTOCOMMIT", poolclass=sql.NullPool).connect() as connection:
            connection.exec_driver_sql(statement)

    def new_database(self):
        """Its URL as a person would write it, with the password unescaped."""
        name = f"d{uuid.uuid4().hex[:10]}"
        self._execute(f"CREATE DATABASE {name}")
        return f"{self.driver.partition('+')[0]}://tuner:{PASSWORD}@127.0.0.1:{self.port}/{name}"


class Postgres(Server):
    programs, driver, first_database, crash = ("initdb", "postgres"), "postgresql+psycopg", "postgres", signal.SIGQUIT

    def _set_up(self):
        (self.folder / "password").write_text(PASSWORD)
        return [
            _program("initdb"),
            "-D",
            "data",
            "-U",
            "tuner",
            "--pwfile=password",
            "-A",
            "md5",
            "-E",
            "UTF8",
            "--no-sync",
        ]

    def _command(self):
        return [_program("postgres"), "-D", "data", "-h", "127.0.0.1", "-p", str(self.port), "-k", ""]


class MariaDB(Server):
    programs, driver, first_database, crash = (
        ("mariadb-install-db", "mariadbd"),
        "mysql+pymysql",
        "mysql",
        signal.SIGKILL,
    )

    def _set_up(self):
        (self.folder / "user.sql").write_text(f"GRANT ALL ON *.* TO tuner@'127.0.0.1' IDENTIFIED BY '{PASSWORD}';")
        return [_program("mariadb-install-db"), "--no-defaults", f"--datadir={self.folder}/data", "--skip-test-db"]

    def _command(self):
        options = {
            "datadir": self.folder / "data",
            "socket": self.folder / "socket",
            "init-file": self.folder / "user.sql",
        }
        options |= {
            "bind-address": "127.0.0.1",
            "port": self.port,
            "skip-name-resolve": 1,
            "character-set-server": "utf8mb4",
        }
        return [_program("mariadbd"), "--no-defaults", *(f"--{name}={value}" for name, value in options.items())]


class PgBouncer(Server):
    """In transaction mode, with the smallest pool that hptune supports, in front of a running Postgres."""

    programs, driver, first_database, crash = ("pgbouncer",), Postgres.driver, "postgres", signal.SIGKILL

    def __init__(self, postgres):
        self._postgres = postgres

    def _set_up(self):
        (self.folder / "users").write_text(f'"tuner" "{PASSWORD}"\n')
        settings = {
            "listen_addr": "127.0.0.1",
            "listen_port": self.port,
            "unix_socket_dir": "",
            "auth_type": "md5",
            "auth_file": "users",
            "pool_mode": "transaction",
            "default_pool_size": 2,
            # Successive transactions of one client then get different sessions, as they do under load.
            "server_round_robin": 1,
        }
        lines = ["[databases]", f"* = host=127.0.0.1 port={self._postgres.port}", "[pgbouncer]"]
        lines += [f"{name} = {value}" for name, value in settings.items()]
        (self.folder / "pgbouncer.ini").write_text("\n".join(lines) + "\n")
        return [_program("pgbouncer"), "--version"]

    def _command(self):
        return [_program("pgbouncer"), "pgbouncer.ini"]
