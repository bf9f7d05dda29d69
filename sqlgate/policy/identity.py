"""The parts of the policy's model that say whom an agent acts for: claims, pinned settings, the role and JWTs."""

import re
from collections.abc import Collection, Mapping
from typing import Annotated, Final, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from sqlgate.policy import claims, fields, units
from sqlgate.policy.fields import Section
from sqlgate.policy.names import MAX_NAME_BYTES

SHORTEST_SECRET: Final = 32
"""An agent holds a token, and could guess a shorter secret from it at leisure."""
_NOT_PINNABLE: Final = {
    r"role|session_authorization": "use `database_role`",
    r"(statement|lock|idle_in_transaction_session|transaction|idle_session)_timeout": "use `timeouts`",
    r"sqlgate\..*|(default_)?transaction_read_only|standard_conforming_strings|track_counts": "the gate sets it",
    r"client_encoding|transaction_\w+|session_replication_role|user|database|options|replication": "leave it out",
}


def _claim_name(name: str) -> str:
    if not claims.NAME.fullmatch(name := name.strip()) or name == claims.ALL:
        raise ValueError(f"a claim's name is letters, digits and underscores, and not `claims`; {name!r} is not one")
    return name


def _pinnable(name: str) -> str:
    if not re.fullmatch(r"[a-z_][\w$]*(\.[a-z_][\w$]*)*", name := name.strip().lower(), re.ASCII):
        raise ValueError(f'expected the name of one setting, such as "app.tenant", not {name!r}')
    for names, instead in _NOT_PINNABLE.items():
        if re.fullmatch(names, name):
            raise ValueError(f"{name} cannot be pinned: {instead}")
    return name


def _setting_value(given: object) -> object:
    if isinstance(given, str) and "\0" in given:
        raise ValueError("must not hold a NUL character")
    return str(given).lower() if isinstance(given, int | float) else given


def _given_twice(*_: str) -> str:
    raise ValueError("a setting is given twice")


def role_name(name: str) -> str:
    is_reserved = name in ("public", "none") or name.startswith("pg_")
    if is_reserved or not (name.isprintable() and 0 < len(name.encode()) <= MAX_NAME_BYTES):
        raise ValueError(f"{name!r} cannot be the name of a role")
    return name


def _keys_url(url: str) -> str:
    parts = urlsplit(url)
    if not parts.hostname or parts.scheme not in ("https", "http" if units.is_loopback(parts.hostname) else "https"):
        raise ValueError("must begin with https://, or with http:// for a server on this machine")
    return url


def _secret(text: str) -> str:
    if len(text.encode()) < SHORTEST_SECRET:
        raise ValueError(f"must be at least {SHORTEST_SECRET} bytes long")
    return text


ClaimName = Annotated[str, AfterValidator(_claim_name)]
RoleName = Annotated[fields.Text, AfterValidator(role_name)]
PinnedSettings = Annotated[
    dict[Annotated[str, AfterValidator(_pinnable)], Annotated[str, BeforeValidator(_setting_value)]],
    fields.by_dotted_name(_given_twice),
]


class Jwt(Section):
    """The application's own tokens, accepted as this agent's password. Give one of the first three keys."""

    jwks_url: Annotated[fields.Text, AfterValidator(_keys_url)] | None = Field(
        default=None, description="Where the issuer publishes its public keys."
    )
    secret: Annotated[str, AfterValidator(_secret)] | None = Field(
        default=None, repr=False, description="The shared secret of HS256, HS384 or HS512."
    )
    secret_file: fields.FilePath | None = Field(default=None, description="A file that holds it, read at each login.")
    issuer: fields.Text | None = Field(default=None, description="What `iss` must be.")
    audience: fields.Text | None = Field(
        default=None, description="What `aud` must be or contain. Without this key, a token that has one is refused."
    )

    @model_validator(mode="after")
    def _has_one_source_of_keys(self) -> Self:
        if sum(source is not None for source in (self.jwks_url, self.secret, self.secret_file)) != 1:
            raise ValueError("give exactly one of jwks_url, secret and secret_file")
        return self


def check_uses(listed: Collection[str], conditions: Mapping[str, str], pinned: Mapping[str, str]) -> None:
    """Raises ValueError for a claim that a credential need not carry, or that would be taken for plain text."""
    known = "|".join((*listed, claims.ALL))
    used = [(place, name) for place, condition in conditions.items() for name in claims.named_in(condition)]
    for place, condition in conditions.items():
        if quoted := re.search(rf"'(:(?:{known}))'|:'({known})'", condition):
            raise ValueError(f"{place}: write :{(quoted[1] or quoted[2]).lstrip(':')} without quotes")
    for setting, value in pinned.items():
        if name := claims.named_by_setting(value):
            used.append((f"pinned_settings.{setting}", name))
        elif within := re.search(rf"(?<!:):({known})\b", value):
            raise ValueError(f"pinned_settings.{setting}: {within[0]} must be the whole value")
    for place, name in used:
        if name not in (*listed, claims.ALL):
            raise ValueError(f'{place} uses :{name}, which is not listed: add claims = ["{name}"]')
