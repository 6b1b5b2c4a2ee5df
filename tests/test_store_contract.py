"""The shipped contract suite, on every store."""

import pytest
import trustme
from sqlalchemy import create_engine

from coldagent.testing import StoreContract
from harness import servers
from tests.support import stock
from tests.support.helpers import KEY


class TestInProcess(StoreContract):
    @pytest.fixture
    def store(self, name):
        return f"memory://{name}"


class TestSharedStores(StoreContract):
    @pytest.fixture
    def store(self, shared_url):
        return shared_url


class TestRedisWithTlsAndAcl(StoreContract):
    @pytest.fixture(scope="class")
    @staticmethod
    def store():
        authority, server = trustme.CA(), servers.Redis()
        authority.cert_pem.write_to_path(server.folder / "ca.pem")
        authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(
            server.folder / "tls.pem"
        )
        server.command += ["--port", 0, "--tls-port", server.port, "--tls-auth-clients", "no"]
        server.command += ["--tls-cert-file", "tls.pem", "--tls-key-file", "tls.pem"]
        # The permissions that docs/stores.md lists.
        rules = "~coldagent:* +@connection +@scripting +@read +@write -@dangerous"
        server.command += [
            "--user",
            "default",
            "off",
            "--user",
            "app",
            "on",
            ">p@ss/word",
            *rules.split(),
        ]
        with server:
            yield f"rediss://app:p%40ss%2Fword@127.0.0.1:{server.port}/2?ssl_ca_certs={server.folder}/ca.pem"


class TestAnAppsRedisClient(StoreContract):
    @pytest.fixture
    def store(self, redis_server):
        with redis_server.client(decode_responses=True) as client:
            yield client


class TestSqlHistory(StoreContract):
    history_only = True

    @pytest.fixture
    def store(self, sqlite_url):
        engine = create_engine(sqlite_url)
        stock.SQLChatMessageHistory("creates the table", connection=engine)
        yield lambda session: stock.SQLChatMessageHistory(session, connection=engine)
        engine.dispose()


class TestEncryptedRedis(StoreContract):
    encryption_key = KEY

    @pytest.fixture
    def store(self, redis_url):
        return redis_url


class TestEncryptedSqlHistory(TestSqlHistory):
    encryption_key = KEY
