"""Redis, Sentinel, Cluster, Memcached and PostgreSQL processes on free loopback ports."""

import getpass
import os
import random
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psycopg
import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

REDIS = os.environ.get("TEST_REDIS_SERVER", "redis-server")
"""The program to test against, such as valkey-server."""


def free_port():
    # Below the range that the system hands to clients, so a restarted server gets its port back.
    while True:
        port = random.SystemRandom().randrange(12000, 32000)
        with socket.socket() as probe:
            try:
                probe.bind(("127.0.0.1", port))
            except OSError:
                continue
        return port


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while True:
        try:
            if result := condition():
                return result
        except (OSError, redis.RedisError, psycopg.OperationalError):
            pass
        assert time.monotonic() < deadline, f"still waiting for {condition} after {seconds} s"
        time.sleep(0.02)


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class Server:
    user = None

    def __init__(self):
        self.port = free_port()
        self.folder = Path(tempfile.mkdtemp(prefix="coldagent-"))
        self.command = []

    def start(self):
        assert shutil.which(self.command[0]), f"{self.command[0]} is missing: run scripts/test"
        self.process = subprocess.Popen(
            list(map(str, self.command)), cwd=self.folder, stdout=subprocess.DEVNULL, user=self.user
        )
        wait_until(lambda: is_listening(self.port))

    def kill(self):
        self.process.kill()
        self.process.wait()

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *error):
        self.kill()
        shutil.rmtree(self.folder)


class Redis(Server):
    def __init__(self, *options, program=REDIS):
        super().__init__()
        self.command = [program, "--port", self.port, "--bind", "127.0.0.1", "--save", "", *options]
        self.url = f"redis://127.0.0.1:{self.port}"

    def client(self, **options):
        return redis.Redis("127.0.0.1", self.port, retry=Retry(NoBackoff(), 0), **options)

    def do(self, *command):
        with self.client() as client:
            return client.execute_command(*command)


class Memcached(Server):
    def __init__(self, *options):
        super().__init__()
        self.command = ["memcached", "-l", "127.0.0.1", "-p", self.port, "-u", getpass.getuser()]
        self.command += options
        self.url = f"memcached://127.0.0.1:{self.port}"

    def do(self, line):
        with socket.create_connection(("127.0.0.1", self.port)) as link, link.makefile("rb") as got:
            link.sendall(f"{line}\r\n".encode())
            return list(iter(lambda: got.readline().decode().strip(), "END"))


class _Unprivileged(Server):
    """PostgreSQL and PgBouncer refuse to run as root."""

    user = "nobody" if os.getuid() == 0 else None

    def __init__(self):
        super().__init__()
        self.url = f"postgresql://postgres@127.0.0.1:{self.port}/postgres"
        if self.user:
            shutil.chown(self.folder, self.user)

    def start(self):
        super().start()
        wait_until(lambda: self.do("SELECT 1"))

    def do(self, statement, *values):
        with psycopg.connect(self.url, autocommit=True) as connection:
            cursor = connection.execute(statement, values or None)
            return cursor.fetchall() if cursor.description else None


def _installed(program):
    """Debian keeps these off the PATH."""
    folders = [
        os.environ["PATH"],
        *map(str, Path("/usr/lib/postgresql").glob("*/bin")),
        "/usr/sbin",
    ]
    found = shutil.which(program, path=os.pathsep.join(folders))
    assert found, f"{program} is missing: run scripts/test"
    return found


class Postgres(_Unprivileged):
    def __init__(self, *options):
        super().__init__()
        create = [
            _installed("initdb"),
            "-N",
            "-A",
            "trust",
            "-U",
            "postgres",
            "--no-locale",
            "-E",
            "UTF8",
            "data",
        ]
        subprocess.run(create, cwd=self.folder, user=self.user, check=True, capture_output=True)
        self.command = [_installed("postgres"), "-D", "data", "-h", "127.0.0.1", "-p", self.port]
        self.command += ["-k", "", "--log_min_messages=panic", *options]

    def cut_clients(self):
        self.do(
            "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE application_name = %s",
            "coldagent",
        )

    def kill(self):
        """A crash, with recovery at the next start. SIGKILL would leave its children running."""
        self.process.send_signal(signal.SIGQUIT)
        self.process.wait()


class PgBouncer(_Unprivileged):
    """In transaction mode, with fewer server connections than one pool has."""

    def __init__(self, postgres):
        super().__init__()
        (self.folder / "bouncer.ini").write_text(
            f"[databases]\npostgres = host=127.0.0.1 port={postgres.port} user=postgres\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {self.port}\nauth_type = any\n"
            "unix_socket_dir =\npool_mode = transaction\ndefault_pool_size = 3\n"
            "server_round_robin = 1\n"
        )
        self.command = [_installed("pgbouncer"), "-q", "bouncer.ini"]


@contextmanager
def sentinel():
    """A master, its replica and one Sentinel. Gives (url, master, replica)."""
    with (
        Redis("--repl-diskless-sync-delay", 0) as master,
        Redis("--replicaof", "127.0.0.1", master.port) as replica,
    ):
        wait_until(lambda: replica.do("INFO", "replication")["master_link_status"] == "up")
        with master.client() as client:  # the stream starts only after the replica's first report
            wait_until(
                lambda: client.set("probe", 1) and client.delete("probe") and client.wait(1, 200)
            )
        watcher = Redis()
        (watcher.folder / "sentinel.conf").write_text(
            f"port {watcher.port}\nbind 127.0.0.1\n"
            f"sentinel monitor main 127.0.0.1 {master.port} 1\n"
            "sentinel down-after-milliseconds main 1500\nsentinel failover-timeout main 3000\n"
        )
        watcher.command = [REDIS, "sentinel.conf", "--sentinel"]
        with watcher:
            wait_until(lambda: watcher.do("SENTINEL", "REPLICAS", "main"))
            yield f"redis+sentinel://127.0.0.1:{watcher.port}/main", master, replica


@contextmanager
def cluster(spare=0):
    """Three masters, and `spare` more that have no slots. Gives (url, nodes)."""
    with ExitStack() as stack:
        buses = [free_port() for _ in range(3 + spare)]
        nodes = [
            stack.enter_context(Redis("--cluster-enabled", "yes", "--cluster-port", bus))
            for bus in buses
        ]
        for node in nodes:  # or a master that gives up its last slot becomes a replica
            node.do("CONFIG", "SET", "cluster-allow-replica-migration", "no")
        for number, node in enumerate(nodes[:3]):
            slots = number * 16384 // 3, (number + 1) * 16384 // 3 - 1
            node.do("CLUSTER", "ADDSLOTSRANGE", *slots)
            node.do("CLUSTER", "SET-CONFIG-EPOCH", number + 1)
        for node in nodes[1:]:
            node.do("CLUSTER", "MEET", "127.0.0.1", nodes[0].port, buses[0])
        wait_until(lambda: all("cluster_state:ok" in str(n.do("CLUSTER", "INFO")) for n in nodes))
        yield "redis+cluster://" + ",".join(f"127.0.0.1:{n.port}" for n in nodes[:3]), nodes


def move_slot(nodes, slot, source, target, pause=0.0):
    """The steps of a resharding, a key at a time, with a pause while the slot is split."""
    ids = {node: node.do("CLUSTER", "MYID").decode() for node in (source, target)}
    wait_until(lambda: target.do("CLUSTER", "SETSLOT", slot, "IMPORTING", ids[source]))
    wait_until(lambda: source.do("CLUSTER", "SETSLOT", slot, "MIGRATING", ids[target]))
    while keys := source.do("CLUSTER", "GETKEYSINSLOT", slot, 1):
        source.do("MIGRATE", "127.0.0.1", target.port, keys[0], 0, 5000)
        time.sleep(pause)
        pause = 0
    time.sleep(pause)
    for node in dict.fromkeys([target, source, *nodes]):
        wait_until(lambda node=node: node.do("CLUSTER", "SETSLOT", slot, "NODE", ids[target]))
