"""A viser server that listens exactly where it was asked to, and speaks to its own pages only."""

import errno
import io
import ipaddress
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from ..errors import InputError
from ..extras import require

if TYPE_CHECKING:
    import viser

LOOPBACK = "127.0.0.1"


@contextmanager
def open_server(host: str, port: int) -> Iterator["viser.ViserServer"]:
    """Port 0 is any free one."""
    library = require("viser", "view")
    address = _bindable_address(host, port)
    with redirect_stdout(io.StringIO()):  # its banner
        server = library.ViserServer(address, port, verbose=False)
    server.request_share_url = lambda verbose=True: None  # or a page could open a tunnel to the internet
    try:
        if port not in (0, server.get_port()):  # taken since it was checked
            raise _in_use(port)
        yield server
    finally:
        with redirect_stdout(io.StringIO()):
            server.stop()


def url_of(server: "viser.ViserServer") -> str:
    address = ipaddress.ip_address(server.get_host())
    if address.is_unspecified:
        address = ipaddress.ip_address(LOOPBACK if address.version == 4 else "::1")
    return f"http://{address if address.version == 4 else f'[{address}]'}:{server.get_port()}"


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


def is_own_page(server: "viser.ViserServer", client: "viser.ClientHandle") -> bool:
    """A browser lets any site open a WebSocket to this machine, and viser does not ask who is calling."""
    request = server._websock_server._live_connections[client.client_id].request
    assert request is not None  # the handshake is over
    page = urlsplit(request.headers.get("Origin", ""))
    if page.netloc != request.headers.get("Host"):
        return False
    # A site may also point a name of its own at this machine.
    return is_loopback(page.hostname or "") or not is_loopback(server.get_host())


def _bindable_address(host: str, port: int) -> str:
    """viser would move on from a busy port, and wait for ever on a host that it cannot bind."""
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        socket.create_server(address, family=family).close()
    except (socket.gaierror, UnicodeError) as error:
        raise InputError(f"--host {host}: is not an address or a known name") from error
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise _in_use(port) from error
        cause = os.strerror(error.errno or 0)
        raise InputError(
            f"cannot listen on {host}, port {port} ({cause}); change --host or --port"
        ) from error
    return str(address[0])


def _in_use(port: int) -> InputError:
    return InputError(f"port {port} is in use; choose another with --port, or --port 0 for any free one")
