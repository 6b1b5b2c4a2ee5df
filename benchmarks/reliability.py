"""The long forms of the load and fault tests. See docs/reliability.md.

python -m benchmarks.reliability
"""

import contextlib
import tempfile
import time

from benchmarks.report import table
from harness import faults, servers

RETRIED = [
    ("100 kills", faults.kill_and_retry, 100),
    ("1,000 timeouts", faults.time_out_and_retry, 1000),
]


@contextlib.contextmanager
def every_store():
    """A URL for each shared store, in a scratch folder."""
    with contextlib.ExitStack() as stack:
        enter = stack.enter_context
        enter(contextlib.chdir(enter(tempfile.TemporaryDirectory())))
        yield {
            "Redis": enter(servers.Redis()).url,
            "PostgreSQL": enter(servers.Postgres()).url,
            "SQLite": "sqlite:///chats.db",
            "Memcached": enter(servers.Memcached("-m", "2048")).url,
            "Redis Sentinel": enter(servers.sentinel())[0],
            "Redis Cluster": enter(servers.cluster())[0],
        }


def main():
    with every_store() as stores:
        lines = []
        for name, url in stores.items():
            for users in 1, 500:
                started = time.perf_counter()
                result = faults.crowd(url, turns=10_000, users=users)
                lines.append(
                    [name, users, *result.values(), f"{time.perf_counter() - started:.0f}"]
                )
        print(table(["", "conversations", "stored", "lost", "seconds"], lines), flush=True)
        lines = [[name, *faults.kill_writers(url, 100).values()] for name, url in stores.items()]
        print(table(["100 kills", "stored", "lost"], lines), flush=True)
        for label, scenario, times in RETRIED:
            results = {name: scenario(url, times) for name, url in stores.items()}
            lines = [[name, *result.values()] for name, result in results.items()]
            print(table([label, *results["Redis"]], lines), flush=True)
        lines = [[name, *scenario(5).values()] for name, scenario in faults.FAULTS.items()]
        print(table(["5 times each", "stored", "lost", "`StoreError`s", "slowest turn, s"], lines))


if __name__ == "__main__":
    main()
