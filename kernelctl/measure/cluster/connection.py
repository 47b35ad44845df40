"""Reaching a scheduler, or saying within seconds why not."""

import asyncio
import logging
import re
import warnings

from distributed import Client, Security
from distributed.comm import connect
from distributed.versions import VersionMismatchWarning

from kernelctl.errors import InputError, MachineError

PATIENCE = 3  # seconds


def client_of(address: str) -> Client:
    """TLS is set up in Dask's own configuration."""
    logging.getLogger("distributed").setLevel(logging.CRITICAL)  # it logs, with tracebacks, what is reported here
    warnings.filterwarnings("ignore", category=VersionMismatchWarning)  # of packages that no measurement depends on
    found = re.fullmatch(r"((?:tcp://|tls://)?(?:[\w.-]+|\[[0-9a-fA-F:]+\]):([0-9]{1,5}))/?", address.strip())
    if not found or int(found[2]) > 65535:
        raise InputError(f"--cluster {address}: expected a scheduler's address, as tcp://HOST:PORT or tls://HOST:PORT")
    address = found[1]
    try:
        options = Security().get_connection_args("client")
    except OSError as error:
        raise InputError(f"the files in Dask's distributed.comm.tls settings cannot be read: {error}") from None
    if address.startswith("tls://") and not options["ssl_context"]:
        raise InputError(f"--cluster {address}: Dask's distributed.comm.tls settings name no CA file and certificate")
    if options["require_encryption"] and not address.startswith("tls://"):
        raise InputError(f"--cluster {address}: Dask's settings require encryption, so the address starts with tls://")

    async def shake_hands() -> None:
        """A client would wait for ever on a port that is open but silent, such as the dashboard's."""
        await (await asyncio.wait_for(connect(address, PATIENCE, **options), PATIENCE + 2)).close()

    try:
        asyncio.run(shake_hands())
        return Client(address, timeout=10 * PATIENCE, set_as_default=False)
    except Exception as error:  # what answers may speak any protocol
        cause = re.sub(r"in <.*?>: ", "", str(error.__cause__ or "") or str(error)) or "nothing answers as one"
        raise MachineError(f"cannot reach a Dask scheduler at {address}: {cause}") from None
