"""The listening socket, and uvicorn on it with limits on connections and on how long each may keep it waiting.

uvicorn 0.58 has no timeout for a request's head or for a write. It also leaves accepting to asyncio, which takes
connections until the process has no file descriptor left, and then logs a traceback for each further try.
"""

import asyncio
import contextlib
import ipaddress
import logging
import math
import os
import signal
import socket
import sys
import time
from typing import Any

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.h11_impl import H11Protocol

from litert_executor.errors import Error

_MAX_CONNECTIONS = 512
_BACKLOG = 2048  # connections that wait to be accepted
_HEAD_SECONDS = 10  # for a request's line and headers
_WRITE_SECONDS = 20  # in which a client must read some of its answer
_CROWDED_SECONDS = 0.5  # that a client may keep the server waiting while another needs its connection
_GRACE_SECONDS = 30  # that open requests get after SIGTERM
_POLL_SECONDS = 0.1
_QUIET_SECONDS = 60  # before a warning is logged again
_SEND_BUFFER_BYTES = 1 << 16  # by default the system would take megabytes of an answer that nobody reads


def listen(host: str, port: int) -> socket.socket:
    """Opens the listening socket. Call it before the model loads, so that a port in use is refused at once."""
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address, family=family, backlog=_BACKLOG)
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", error)
        raise Error(f"Cannot listen on {host!r}, port {port}: {reason}. Choose another --host or --port.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)  # or a small piece would wait for the next
    return listener


def is_loopback(listener: socket.socket) -> bool:
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback


def serve(application: ASGIApp, listener: socket.socket, name: str) -> None:
    """Serves the model `name` until SIGTERM or Ctrl-C, and returns once the open requests have ended."""
    for handler in logging.getLogger().handlers:
        handler.addFilter(_RepeatedWarningFilter())
    server = Server(application, listener)
    for number in (signal.SIGTERM, signal.SIGINT):  # uvicorn raises the signal again when it has finished
        signal.signal(number, server.handle_exit)
    host, port, *_ = listener.getsockname()
    url_host = f"[{host}]" if ":" in host else host
    print(f"Serving {name} at http://{url_host}:{port}/v1", file=sys.stderr, flush=True)
    server.run()


class _RepeatedWarningFilter(logging.Filter):
    """Lets each line of code warn once a minute, so that clients cannot fill the log. Other levels always pass."""

    def __init__(self) -> None:
        super().__init__()
        self._logged_at: dict[tuple[str, int], float] = {}

    def filter(self, record: logging.LogRecord) -> bool:
        if record.levelno != logging.WARNING:
            return True
        line = (record.pathname, record.lineno)
        if record.created - self._logged_at.get(line, -math.inf) < _QUIET_SECONDS:
            return False
        self._logged_at[line] = record.created
        return True


class _Connection(H11Protocol):
    """An HTTP connection that knows how long the server has been waiting for its client."""

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        transport.set_write_buffer_limits(0)  # so that a write waits until the last one has gone
        self._idle_since = time.monotonic()
        self._unsent_bytes = 0
        self._sent_at = self._idle_since

    def on_response_complete(self) -> None:
        self._idle_since = time.monotonic()
        super().on_response_complete()

    def resume_writing(self) -> None:
        self._unsent_bytes = 0
        super().resume_writing()

    def seconds_waited(self) -> float:
        """For how long the server has been waiting for this client: to send a request, or to read an answer."""
        now = time.monotonic()
        unsent = self.transport.get_write_buffer_size()
        if unsent != self._unsent_bytes:
            self._unsent_bytes = unsent
            self._sent_at = now
        if unsent:
            return now - self._sent_at
        return now - self._idle_since if self._is_idle() or self.cycle.more_body else 0

    def is_overdue(self) -> bool:
        """Whether to drop the client. A late body is left to the application, which answers it with a 408."""
        seconds = self.seconds_waited()
        if self._unsent_bytes:
            return seconds > _WRITE_SECONDS
        return self._is_idle() and seconds > _HEAD_SECONDS

    def _is_idle(self) -> bool:
        return self.cycle is None or self.cycle.response_complete


class Server(uvicorn.Server):
    """A uvicorn server that accepts connections itself, and drops the clients that keep it waiting."""

    def __init__(self, application: ASGIApp, listener: socket.socket) -> None:
        config = uvicorn.Config(
            application,
            loop="asyncio",
            ws="none",
            lifespan="off",
            log_config=None,
            log_level="error",  # its warnings are about single requests, so a client could fill the log with them
            access_log=False,
            timeout_graceful_shutdown=_GRACE_SECONDS,
        )
        super().__init__(config)
        self._listener = listener
        self._max_connections = _max_connections()

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets=[])
        self._listener.setblocking(False)
        self._accepting = asyncio.create_task(self._accept())
        self._sweeping = asyncio.create_task(self._drop_overdue())

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._accepting.cancel()
        await asyncio.wait([self._accepting])
        await super().shutdown([self._listener])
        self._sweeping.cancel()

    async def _accept(self) -> None:
        loop = asyncio.get_running_loop()
        while True:
            try:
                client, _ = await loop.sock_accept(self._listener)
            except OSError:  # the client has left already, or something else has taken the descriptors
                await self._make_room()
                continue
            with contextlib.suppress(OSError):  # it has left by now
                client.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER_BYTES)
                await loop.connect_accepted_socket(self._new_connection, client)
            while len(self.server_state.connections) > self._max_connections:
                await self._make_room()

    def _new_connection(self) -> _Connection:
        return _Connection(self.config, self.server_state, app_state={})

    def _connections(self) -> list[_Connection]:
        return [one for one in self.server_state.connections if isinstance(one, _Connection)]

    async def _make_room(self) -> None:
        """Drops the client that has kept the server waiting longest, or else waits a little."""
        slowest = max(self._connections(), key=_Connection.seconds_waited, default=None)
        if slowest and slowest.seconds_waited() > _CROWDED_SECONDS:
            slowest.transport.abort()
            await asyncio.sleep(0)  # in which it closes
        else:
            await asyncio.sleep(_POLL_SECONDS)

    async def _drop_overdue(self) -> None:
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            for connection in self._connections():
                if connection.is_overdue():
                    connection.transport.abort()


def _max_connections() -> int:
    """Connections may take up to half of the process's file descriptors."""
    descriptors = os.sysconf("SC_OPEN_MAX") if hasattr(os, "sysconf") else -1
    return min(_MAX_CONNECTIONS, descriptors // 2) if descriptors > 0 else _MAX_CONNECTIONS
