"""Where a sampler listens."""

import ipaddress
import re
from contextlib import suppress
from typing import NamedTuple

from halograph.base.errors import HalographError


class Address(NamedTuple):
    host: str
    port: int
    tls: bool = False

    @classmethod
    def read(cls, text: str) -> "Address":
        found = re.fullmatch(r"(tls://)?([\w.-]+|\[[0-9a-fA-F:.]+\]):([0-9]{1,5})", str(text), re.A)
        if not found or int(found[3]) > 65535:
            raise HalographError(
                f"A sampler's address is HOST:PORT or tls://HOST:PORT, as in 127.0.0.1:8815, "
                f"not {text!r}."
            )
        # No name server gets a say in what counts as loopback.
        host = "127.0.0.1" if found[2] == "localhost" and not found[1] else found[2]
        return cls(host, int(found[3]), bool(found[1]))

    @property
    def is_loopback(self) -> bool:
        with suppress(ValueError):
            return ipaddress.ip_address(self.host.strip("[]")).is_loopback
        return False

    @property
    def location(self) -> str:
        return f"grpc+{'tls' if self.tls else 'tcp'}://{self.host}:{self.port}"

    def __str__(self) -> str:
        return f"{'tls://' * self.tls}{self.host}:{self.port}"
