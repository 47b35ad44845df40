"""This module connects to a Dask scheduler, or says within seconds why it cannot."""

import asyncio
import ipaddress
import logging
import re
import warnings

from distributed import Client, Security
from distributed.comm import connect
from distributed.versions import VersionMismatchWarning

from kernelctl.errors import InputError, MachineError

CONNECT_TIMEOUT = 3  # seconds

_ADDRESS = re.compile(r"(?:tcp://|tls://)?(?P<host>[\w.-]+|\[[0-9a-fA-F:]+\]):(?P<port>[0-9]{1,5})")


def connect_to_scheduler(address: str, allow_unencrypted: bool = False) -> Client:
    """Return a client of the scheduler. Its TLS keys come from Dask's own configuration.

    Plain TCP is refused, before anything is sent, unless the scheduler is on loopback or `allow_unencrypted` is set.
    """
    logging.getLogger("distributed").setLevel(logging.CRITICAL)  # it logs, with tracebacks, what is reported here
    warnings.filterwarnings("ignore", category=VersionMismatchWarning)  # of packages that no measurement depends on
    found = _ADDRESS.fullmatch(address.strip().removesuffix("/"))
    if not found or int(found["port"]) > 65535:
        raise InputError(f"--cluster {address}: expected a scheduler's address, as tcp://HOST:PORT or tls://HOST:PORT")
    address, is_encrypted = found[0], found[0].startswith("tls://")
    try:
        options = Security().get_connection_args("client")
    except OSError as error:
        raise InputError(f"the files in Dask's distributed.comm.tls settings cannot be read: {error}") from None
    if is_encrypted and not options["ssl_context"]:
        raise InputError(f"--cluster {address}: Dask's distributed.comm.tls settings name no CA file and certificate")
    if options["require_encryption"] and not is_encrypted:
        raise InputError(f"--cluster {address}: Dask's settings require encryption, so the address starts with tls://")
    if not (is_encrypted or allow_unencrypted or _is_loopback(found["host"])):
        raise InputError(
            f"--cluster {address}: your kernels and their Python files would cross the network unencrypted; "
            "use a tls:// address, or pass --allow-unencrypted if you trust the network"
        )

    async def shake_hands() -> None:
        """Open and close a connection, since a client would wait for ever on a port that is open but silent."""
        await (await asyncio.wait_for(connect(address, CONNECT_TIMEOUT, **options), 1.5 * CONNECT_TIMEOUT)).close()

    try:
        asyncio.run(shake_hands())
        return Client(address, timeout=10 * CONNECT_TIMEOUT, set_as_default=False)
    except Exception as error:  # what answers may speak any protocol
        cause = re.sub(r"in <.*?>: ", "", str(error.__cause__ or "") or str(error)) or "nothing answers as one"
        raise MachineError(f"cannot reach a Dask scheduler at {address}: {cause}") from None


def _is_loopback(host: str) -> bool:
    """Return whether a host is written as loopback. No other name counts, since what it resolves to can change."""
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"
