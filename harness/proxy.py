"""A loopback relay in front of a store, which counts requests and can lose a reply."""

import socket
import socketserver
import threading
import time
from contextlib import suppress
from selectors import EVENT_READ, DefaultSelector


class Serving:
    """Runs a `socketserver` server on a thread for the length of a `with` block."""

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *error):
        self.shutdown()
        self.socket.close()


class Proxy(Serving, socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 128

    def __init__(self, target_port):
        super().__init__(("127.0.0.1", 0), _Relay)
        self.target_port = target_port
        self.port = self.server_address[1]
        self.round_trips = self.connections = self.cuts = self.bytes = 0
        self.delay = 0
        self.accept_delay = 0
        """Seconds before each new connection reaches the store."""
        self.cut_after = None
        """Bytes: the next request that holds them is delivered, and its reply is lost."""


class _Relay(socketserver.BaseRequestHandler):
    def handle(self):
        proxy, asked, doomed = self.server, False, False
        proxy.connections += 1
        time.sleep(proxy.accept_delay)
        with (
            socket.create_connection(("127.0.0.1", proxy.target_port)) as store,
            DefaultSelector() as selector,
            suppress(OSError),
        ):
            for link in store, self.request:
                link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                selector.register(link, EVENT_READ)
            while data := (source := selector.select()[0][0].fileobj).recv(1 << 20):
                proxy.bytes += len(data)
                if source is self.request:
                    time.sleep(proxy.delay)
                    asked = True
                    if proxy.cut_after and proxy.cut_after in data:
                        doomed, proxy.cut_after = True, None
                    store.sendall(data)
                elif doomed:
                    proxy.cuts += 1
                    return
                else:
                    proxy.round_trips += asked
                    asked = False
                    self.request.sendall(data)
