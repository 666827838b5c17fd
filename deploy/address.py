"""Where the server is."""

import ipaddress
import re
from dataclasses import dataclass
from typing import Self
from urllib.parse import urlsplit

from fl_app.errors import UserError

DEFAULT_PORT = 9092
_HOST_NAME = re.compile(r"[a-z0-9_]([a-z0-9_.-]{0,251}[a-z0-9_])?")


@dataclass(frozen=True)
class Address:
    """A host name or IP address, with a port."""

    host: str
    port: int

    @classmethod
    def parse(cls, text: str, default_port: int = DEFAULT_PORT) -> Self:
        """Read `HOST`, `HOST:PORT` or `[IPV6]:PORT`."""
        bare_ipv6 = text.count(":") > 1 and "[" not in text and "/" not in text
        try:
            parts = urlsplit(f"//[{text}]" if bare_ipv6 else f"//{text}")
            host, port = parts.hostname or "", parts.port
            valid = (_HOST_NAME.fullmatch(host) or ipaddress.ip_address(host)) and port != 0
        except ValueError:
            valid = False
        if not valid or re.search(r"[/@?#\s]", text):
            raise UserError(f"{text!r} is not an address; write HOST or HOST:PORT")
        return cls(host, port or default_port)

    @property
    def is_loopback(self) -> bool:
        """Whether it names this machine alone."""
        return self.host in ("localhost", "127.0.0.1", "::1")

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"
