"""The policy file's `[console]` section."""

from typing import Annotated, Self

from pydantic import Field, StrictBool, model_validator

from sqlgate.policy import fields
from sqlgate.policy.fields import Section
from sqlgate.policy.units import parse_address


class Console(Section):
    """The web console, `/metrics` and `/healthz`. A change restarts the console."""

    listen: fields.Listen = Field(default="127.0.0.1:6544", description="The console's host and port.")
    cert: fields.FilePath | None = Field(default=None, description="The certificate chain for HTTPS, in PEM.")
    key: fields.FilePath | None = Field(default=None, description="The certificate's private key, in PEM.")
    allow_plaintext: StrictBool = Field(
        default=False, description="Whether the console may listen beyond loopback without `cert`."
    )
    hosts: Annotated[tuple[fields.Text, ...], fields.one_or_many] = Field(
        default=(), description="Host names that it answers to, beyond `localhost` and the one in `listen`."
    )
    url: fields.HttpUrl | None = Field(
        default=None, description="Its address in webhook messages, if a proxy or another name stands in front."
    )
    session: fields.Duration = Field(default=8 * 3600.0, description="How long an operator stays logged in.")

    def link(self, path: str) -> str:
        """The address of a page, for a person who is elsewhere."""
        host, port = parse_address(self.listen)
        host = self.hosts[0] if self.hosts else {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
        own = f"{'https' if self.cert else 'http'}://{f'[{host}]' if ':' in host else host}:{port}"
        return f"{(self.url or own).rstrip('/')}/{path}"

    @model_validator(mode="after")
    def _whole_identity(self) -> Self:
        if (self.cert is None) != (self.key is None):
            raise ValueError("give both cert and key, or neither")
        return self
