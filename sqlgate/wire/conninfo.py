"""The upstream connection string, read as libpq reads it. No message here quotes a password."""

import difflib
import getpass
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Final, Self

from sqlgate.errors import SqlgateError

DEFAULT_SOCKET_FOLDERS: Final = ("/var/run/postgresql", "/tmp")  # Linux distributions', then libpq's own
_CHOICES: Final = {
    "sslmode": ("prefer", "disable", "allow", "require", "verify-ca", "verify-full"),
    "sslnegotiation": ("postgres", "direct"),
    "channel_binding": ("prefer", "disable", "require"),
    "target_session_attrs": ("any", "primary", "read-write", "standby"),
    "gssencmode": ("disable", "prefer"),
}  # the first of each is its default
_AUTH_METHODS: Final = frozenset({"none", "password", "md5", "scram-sha-256", "gss", "sspi", "oauth"})
_TCP_KEYWORDS: Final = (
    "keepalives",
    "keepalives_idle",
    "keepalives_interval",
    "keepalives_count",
    "tcp_user_timeout",
)


@dataclass(frozen=True)
class Address:
    host: str  # a name, a number, or a socket's folder
    port: int
    hostaddr: str = ""  # connected to instead of the name, which the certificate must still bear

    @property
    def socket_path(self) -> str | None:
        local = self.host.startswith("/") and not self.hostaddr
        return f"{self.host}/.s.PGSQL.{self.port}" if local else None

    def __str__(self) -> str:
        return self.socket_path or (f"[{self.host}]" if ":" in self.host else self.host) + f":{self.port}"


@dataclass(frozen=True)
class TlsOptions:
    mode: str
    direct: bool
    rootcert: str
    crl: str
    cert: str
    key: str
    key_password: str = field(repr=False)

    @property
    def required(self) -> bool:
        return self.mode not in ("disable", "allow", "prefer")


@dataclass(frozen=True)
class Upstream:
    addresses: tuple[Address, ...]
    user: str
    dbname: str
    password: str = field(repr=False)
    password_command: str | None = field(repr=False)
    passfile: str
    auth_methods: frozenset[str]
    channel_binding: str
    tls: TlsOptions
    options: str = field(repr=False)
    application_name: str
    target_session_attrs: str
    connect_timeout: int | None
    tcp: tuple[tuple[str, int], ...]

    @classmethod
    def parse(cls, conninfo: str, password_command: str | None = None, *, use_environment: bool = True) -> Self:
        keywords = _Keywords(conninfo, use_environment)
        user = keywords.take("user") or getpass.getuser()
        timeout = _number("connect_timeout", keywords.take("connect_timeout") or "10")
        tcp = {"keepalives": "1"} | {name: value for name in _TCP_KEYWORDS if (value := keywords.take(name))}
        fallback_name = keywords.take("fallback_application_name")
        keywords.take("client_encoding")  # each connection sets its own
        keywords.choose("gssencmode")
        upstream = cls(
            addresses=_addresses(keywords),
            user=user,
            dbname=keywords.take("dbname") or user,
            password=keywords.take("password"),
            password_command=password_command,
            passfile=keywords.take("passfile") or "~/.pgpass",
            auth_methods=_auth_methods(keywords.take("require_auth")),
            channel_binding=keywords.choose("channel_binding"),
            tls=_tls_options(keywords),
            options=keywords.take("options"),
            application_name=keywords.take("application_name") or fallback_name,
            target_session_attrs=keywords.choose("target_session_attrs"),
            connect_timeout=timeout or None,
            tcp=tuple((name, _number(name, value)) for name, value in tcp.items()),
        )
        keywords.refuse_the_rest()
        return upstream

    def describe(self) -> str:
        return f"{self.user}@{','.join(map(str, self.addresses))}/{self.dbname}"


class _Keywords:
    """The string's keywords over the environment's. Whatever nobody takes is refused."""

    def __init__(self, conninfo: str, use_environment: bool) -> None:
        # psycopg takes a tenth of a second to import, which most commands need not spend.
        from psycopg import OperationalError, pq

        _check_url(conninfo)
        defaults = pq.Conninfo.get_defaults()
        self._built_in = {option.keyword.decode(): (option.compiled or b"").decode() for option in defaults}
        try:
            given = pq.Conninfo.parse(conninfo.encode())
            self._values = {
                option.keyword.decode(): option.val.decode()
                for option in (*(o for o in defaults if use_environment and o.val != o.compiled), *given)
                if option.val is not None
            }
        except OperationalError as error:
            raise SqlgateError(f"upstream: {_without_quotations(str(error), self._built_in)}") from None
        except UnicodeError:
            raise SqlgateError("upstream: not UTF-8; in a URL's password, write % as %25") from None

    def take(self, keyword: str) -> str:
        return self._values.pop(keyword, "")

    def choose(self, keyword: str, default: str = "") -> str:
        choices = _CHOICES[keyword]
        value = self.take(keyword) or default or choices[0]
        if value not in choices:
            raise SqlgateError(f"upstream: {keyword} must be one of {', '.join(choices)}")
        return value

    def refuse_the_rest(self) -> None:
        for keyword, value in self._values.items():
            if value not in ("", self._built_in[keyword]):
                raise SqlgateError(
                    f"upstream: sqlgate does not support {keyword}; "
                    "remove it from the connection string or the PG* environment"
                )


def _check_url(conninfo: str) -> None:
    """Catch the passwords that libpq would misread, taking part of one for the host or the database."""
    if "\0" in conninfo:
        raise SqlgateError("upstream: the connection string holds a NUL character")
    url = re.match(r"postgres(?:ql)?://(?P<authority>[^/]*)(?P<path>[^?]*)", conninfo)
    if not url:
        return
    if url["authority"].count("@") > 1 or "@" in url["path"]:
        raise SqlgateError("upstream: the URL has an unescaped @ or /; in a password, write @ as %40 and / as %2F")
    if re.search(r"%(?![0-9A-Fa-f]{2})", conninfo):
        raise SqlgateError("upstream: the URL has an unescaped %; in a password, write % as %25")


def _without_quotations(complaint: str, known: Mapping[str, str]) -> str:
    """libpq quotes the text that it stumbled on, which can be part of a password."""
    quoted = re.search(r'"([^"]*)"\s*$', complaint)
    near = difflib.get_close_matches(quoted[1], known, n=1, cutoff=0.8) if quoted else []
    hint = f"did you mean {near[0]}?" if near else "expected postgresql://user@host/database or key=value pairs"
    cause = re.sub(r':? ?"(?!=").*"', "", complaint.replace('"="', "="), flags=re.DOTALL)
    return f"{cause.strip()}; {hint}"


def _number(keyword: str, text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,9}", text.strip()):
        raise SqlgateError(f"upstream: {keyword} must be a whole number")
    return int(text)


def _addresses(keywords: _Keywords) -> tuple[Address, ...]:
    lists = [keywords.take(keyword).split(",") for keyword in ("host", "hostaddr", "port")]
    count = max(len(lists[0]), len(lists[1]))
    hosts, numbers, ports = (items * count if items == [""] else items for items in lists)
    if len(ports) == 1:
        ports *= count
    if not len(hosts) == len(numbers) == len(ports):
        raise SqlgateError("upstream: the lists of hosts, host addresses and ports differ in length")
    folder = next((name for name in DEFAULT_SOCKET_FOLDERS if Path(name).is_dir()), "/tmp")
    addresses = tuple(
        Address(host or number or folder, _number("port", port or "5432"), number)
        for host, number, port in zip(hosts, numbers, ports, strict=True)
    )
    if not all(0 < address.port < 65536 for address in addresses):
        raise SqlgateError("upstream: port must be from 1 to 65535")
    return addresses


def _auth_methods(require_auth: str) -> frozenset[str]:
    items = require_auth.split(",") if require_auth else []
    named = frozenset(item.removeprefix("!") for item in items)
    negated = {item.startswith("!") for item in items}
    if not named <= _AUTH_METHODS or len(negated) > 1:
        raise SqlgateError(
            f"upstream: require_auth must list some of {', '.join(sorted(_AUTH_METHODS))}, "
            "all or none of them after a !"
        )
    return named if negated == {False} else _AUTH_METHODS - named


def _tls_options(keywords: _Keywords) -> TlsOptions:
    rootcert = keywords.take("sslrootcert")
    options = TlsOptions(
        mode=keywords.choose("sslmode", "verify-full" if rootcert == "system" else ""),
        direct=keywords.choose("sslnegotiation") == "direct",
        rootcert=rootcert,
        crl=keywords.take("sslcrl"),
        cert=keywords.take("sslcert"),
        key=keywords.take("sslkey"),
        key_password=keywords.take("sslpassword"),
    )
    if rootcert == "system" and options.mode != "verify-full":
        raise SqlgateError("upstream: sslrootcert=system needs sslmode=verify-full")
    if options.direct and not options.required:
        raise SqlgateError("upstream: sslnegotiation=direct needs sslmode=require or stronger")
    return options
