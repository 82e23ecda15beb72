"""uvicorn, with a limit on connections and on how long each may keep it waiting.

uvicorn 0.58 has no timeout for a request's head or for a write. It also leaves accepting to asyncio, which takes
connections until the process has no file descriptor left, and then logs a traceback for each further try.
"""

import asyncio
import contextlib
import os
import socket
import time
from typing import Any

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.h11_impl import H11Protocol

_MOST_CONNECTIONS = 512
_HEAD_SECONDS = 10  # for a request's line and headers
_WRITE_SECONDS = 20  # in which a client must read some of its answer
_CROWDED_SECONDS = 0.5  # that a client may keep the server waiting while another needs its place
_GRACE_SECONDS = 30  # that open requests get after SIGTERM
_POLL_SECONDS = 0.1
_SEND_BUFFER_BYTES = 1 << 16  # by default the system would take megabytes of an answer that nobody reads


class _Connection(H11Protocol):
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
        now, unsent = time.monotonic(), self.transport.get_write_buffer_size()
        if unsent != self._unsent_bytes:
            self._unsent_bytes, self._sent_at = unsent, now
        if unsent:
            return now - self._sent_at
        return now - self._idle_since if self._is_idle() or self.cycle.more_body else 0

    def is_overdue(self) -> bool:
        """A late body is left to the application, which answers it with a 408."""
        seconds = self.seconds_waited()
        if self._unsent_bytes:
            return seconds > _WRITE_SECONDS
        return self._is_idle() and seconds > _HEAD_SECONDS

    def _is_idle(self) -> bool:
        return self.cycle is None or self.cycle.response_complete


class Server(uvicorn.Server):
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
        self._capacity = _capacity()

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
                await self._free_a_place()
                continue
            with contextlib.suppress(OSError):  # it has left by now
                client.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER_BYTES)
                await loop.connect_accepted_socket(self._new_connection, client)
            while len(self.server_state.connections) > self._capacity:
                await self._free_a_place()

    def _new_connection(self) -> _Connection:
        return _Connection(self.config, self.server_state, app_state={})

    def _connections(self) -> list[_Connection]:
        return [one for one in self.server_state.connections if isinstance(one, _Connection)]

    async def _free_a_place(self) -> None:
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


def _capacity() -> int:
    """The most connections, which leave half of the process's file descriptors for all else."""
    descriptors = os.sysconf("SC_OPEN_MAX") if hasattr(os, "sysconf") else -1
    return min(_MOST_CONNECTIONS, descriptors // 2) if descriptors > 0 else _MOST_CONNECTIONS
