"""The account that `docker-compose.sql` gives to the workers."""

import os
import subprocess
from pathlib import Path

import sqlalchemy as sql

import hptune
from hptune.storage.database import Database
from tests import processes, servers

SCRIPT = Path(__file__).parents[2] / "docker-compose.sql"


def test_workers_continue_an_old_volume_and_start_a_new_one_without_being_the_superuser(postgres):
    def psql(user, database, *arguments):
        command = [servers._program("psql"), "-h", "127.0.0.1", "-p", str(postgres.port), "-U", user, *arguments]
        passwords = dict.fromkeys(("PGPASSWORD", "POSTGRES_PASSWORD"), servers.PASSWORD)
        return subprocess.run([*command, database], env=os.environ | passwords, capture_output=True, text=True)

    for earlier_trials in (0, 1):
        storage, admin = postgres.new_database(), f"admin{earlier_trials}"
        database, file = storage.rpartition("/")[2], processes.quick_study(trials=2)
        psql("tuner", database, "-c", f"CREATE ROLE {admin} SUPERUSER LOGIN PASSWORD '{servers.PASSWORD}'")
        if earlier_trials:
            hptune.run(file, storage=storage.replace("tuner", admin), set={"search.trials": 1}, progress=False)
        script = psql(admin, database, "-f", SCRIPT)
        assert script.returncode == 0, script.stderr
        assert "authentication failed" in psql(admin, database, "-c", "SELECT 1").stderr
        storage = storage.replace("tuner", "hptune_worker")
        assert hptune.run(file, storage=storage, progress=False).counts.complete == 2
    with Database(storage) as opened:
        rights = "SELECT rolsuper, rolcreaterole, rolcreatedb FROM pg_roles WHERE rolname = current_user"
        assert not any(opened.read(lambda tx: tx.execute(sql.text(rights)).one()))
