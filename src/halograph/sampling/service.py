"""A sampler behind Arrow Flight. No reply depends on an earlier request."""

import hmac
import socket
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa
from pyarrow import flight

from halograph.base.errors import HalographError
from halograph.sampling import tokens, wire
from halograph.sampling.address import Address
from halograph.sampling.sampler import Sampler


class Service(flight.FlightServerBase):
    """Serves from construction until `shutdown`. `tls` is a certificate's file and its key's."""

    def __init__(self, sampler: Sampler, address: Address, tls: tuple[Path, Path] | None) -> None:
        if (secret := tokens.token_for(address)) is None:
            raise HalographError(
                f"Anyone who reaches {address} could read the graph. Set {tokens.VARIABLE} to a "
                "long random text, here and for the trainers."
            )
        if address.tls and tls is None:
            raise HalographError("TLS needs --tls-cert and --tls-key.")
        self._sampler, address = sampler, address._replace(tls=tls is not None)
        self._metadata = wire.write_metadata(sampler.metadata)
        _check_free(address)
        try:
            super().__init__(
                address.location,
                tls_certificates=tls and [tuple(path.read_bytes() for path in tls)],
                middleware={"token": _TokenCheck(secret)},
            )
        except pa.ArrowException:
            advice = "Check that the certificate and its key are PEM files, and belong together."
            raise HalographError(f"Cannot listen on {address}. {advice * address.tls}") from None
        self.address = address._replace(port=self.port)

    def do_action(
        self, context: flight.ServerCallContext, action: flight.Action
    ) -> Iterator[bytes]:
        yield self._metadata

    def do_get(
        self, context: flight.ServerCallContext, ticket: flight.Ticket
    ) -> flight.FlightDataStream:
        try:
            request = wire.read_request(ticket.ticket, self._sampler.metadata.fingerprint)
            return flight.RecordBatchStream(wire.write_reply(self._sampler.ask(request)))
        except HalographError as error:
            raise flight.FlightServerError("Refused", str(error).encode()) from None


class _TokenCheck(flight.ServerMiddlewareFactory):
    def __init__(self, secret: str) -> None:
        self._expected = f"Bearer {secret}".encode()

    def start_call(self, info: flight.CallInfo, headers: dict[str, list[str]]) -> None:
        given = "".join(headers.get("authorization", []))
        if not hmac.compare_digest(given.encode(errors="replace"), self._expected):
            raise flight.FlightUnauthenticatedError("Wrong token")


def _check_free(address: Address) -> None:
    """gRPC may share a port with another server, and says little when it cannot bind."""
    host = address.host.strip("[]")
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        socket.create_server((host, address.port), family=family).close()
    except OSError as error:
        reason = str(error.strerror).partition(" (while")[0]
        raise HalographError(f"Cannot listen on {address}: {reason}. Change --listen.") from None
