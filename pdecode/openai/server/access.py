"""Who may use a server: where it listens, which keys it takes, and which hosts and origins a request may name."""

import hmac
import ipaddress
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from pdecode.checks import check_integer
from pdecode.errors import SettingError
from pdecode.openai.errors import StatusError

_HOST_HEADER = re.compile(r"(?:\[(?P<v6>[0-9a-f:.]+)\]|(?P<name>[\w.-]+))(?::\d+)?")
_ORIGIN = re.compile(rf"[a-z][a-z0-9+.-]*://{_HOST_HEADER.pattern}")
_KEY = re.compile(r"[!-~]+")


@dataclass(frozen=True)
class Access:
    """See `Server` for the meaning of its fields. A single string may stand for each list."""

    host: str
    port: int
    api_keys: Sequence[str] = field(repr=False)
    allowed_hosts: Sequence[str]
    allowed_origins: Sequence[str]

    def __post_init__(self) -> None:
        if not isinstance(self.host, str) or not self.host:
            raise SettingError(f"host must be an address, such as '127.0.0.1', not {self.host!r:.60}.")
        vars(self).update(
            port=check_integer("port", self.port, 0, 65535),
            api_keys=_texts("api_key", self.api_keys, _KEY, "printable ASCII without spaces, and not empty"),
            allowed_hosts=_texts("allowed_hosts", self.allowed_hosts, _HOST_HEADER, "a name such as llm.example.com"),
            allowed_origins=_texts("allowed_origins", self.allowed_origins, _ORIGIN, "like https://app.example.com"),
        )
        if not self.api_keys and not _is_loopback(self.host):
            raise SettingError(
                f"Other machines could reach {self.host}, so it needs an API key. Give api_key= (--api-key), or "
                "listen on 127.0.0.1."
            )

    def check_source(self, headers: Mapping[str, str]) -> None:
        """Refuses what a web page could have sent: to this address, or to a name of its own that leads here."""
        host, origin = headers.get("host", "").lower(), headers.get("origin")
        if not self._is_own(_name_in(host)):
            raise StatusError(
                403, "foreign_host", f"This server is not {host!r:.80}. If it is, give it --allowed-host."
            )
        if origin is not None and origin not in (f"http://{host}", *self.allowed_origins):
            message = f"Pages from {origin!r:.80} may not use this server. If they may, give it --allowed-origin."
            raise StatusError(403, "foreign_origin", message)

    def caller(self, headers: Mapping[str, str]) -> int:
        """Returns the number of the key that a request bears, or 0 where none is needed."""
        scheme, _, given = headers.get("authorization", "").partition(" ")
        matches = [hmac.compare_digest(given.strip().encode(), key.encode()) for key in self.api_keys] or [True]
        if not any(matches) or (self.api_keys and scheme.lower() != "bearer"):
            raise StatusError(
                401, "invalid_api_key", "The API key is missing or wrong. Send 'Authorization: Bearer KEY'."
            )
        return matches.index(True)

    def _is_own(self, name: str) -> bool:
        """Beyond loopback, any numeric address may be this server's, as behind a container's port. No page owns one."""
        if _is_loopback(name) or name in (self.host.lower(), *map(_name_in, self.allowed_hosts)):
            return True
        return not _is_loopback(self.host) and _address(name) is not None


def _texts(name: str, given: Any, form: re.Pattern[str], wanted: str) -> tuple[str, ...]:
    """The message leaves the value out, since it may be a secret."""
    texts = tuple(given) if isinstance(given, list | tuple) else () if given is None else (given,)
    if not all(isinstance(text, str) and form.fullmatch(text) for text in texts):
        raise SettingError(f"Each of {name} must be {wanted}.")
    return texts


def _name_in(host: str) -> str:
    """Returns a `Host` header without its port."""
    return match["v6"] or match["name"] if (match := _HOST_HEADER.fullmatch(host.lower())) else ""


def _address(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(name)
    except ValueError:
        return None


def _is_loopback(name: str) -> bool:
    return name == "localhost" or bool((address := _address(name)) and address.is_loopback)
