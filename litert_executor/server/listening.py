"""The socket, and uvicorn on it until a signal comes."""

import ipaddress
import logging
import signal
import socket
import sys

from starlette.types import ASGIApp

from litert_executor.errors import Error
from litert_executor.server.connections import Server
from litert_executor.server.logs import RepeatFilter

_BACKLOG = 2048  # connections that wait to be accepted


def bound(host: str, port: int) -> socket.socket:
    """A socket on that address. Make it before the model loads, so that a port in use is refused at once."""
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


def serve(application: ASGIApp, listener: socket.socket, greeting: str) -> None:
    """Returns after SIGTERM or Ctrl-C, once the open requests have ended."""
    host, port, *_ = listener.getsockname()
    for handler in logging.getLogger().handlers:
        handler.addFilter(RepeatFilter())
    server = Server(application, listener)
    for number in (signal.SIGTERM, signal.SIGINT):  # uvicorn raises the signal again when it has finished
        signal.signal(number, server.handle_exit)
    print(f"{greeting} http://{f'[{host}]' if ':' in host else host}:{port}/v1", file=sys.stderr, flush=True)
    server.run()
