"""The policy file's `[console]` section."""

from typing import Annotated, Self

from pydantic import Field, StrictBool, model_validator

from sqlgate.policy import fields
from sqlgate.policy.fields import Section


class Console(Section):
    """The web console, `/metrics` and `/healthz`. Read at start."""

    listen: fields.Listen = Field(default="127.0.0.1:6544", description="The console's host and port.")
    cert: fields.FilePath | None = Field(default=None, description="The certificate chain for HTTPS, in PEM.")
    key: fields.FilePath | None = Field(default=None, description="The certificate's private key, in PEM.")
    allow_plaintext: StrictBool = Field(
        default=False, description="Whether the console may listen beyond loopback without `cert`."
    )
    hosts: Annotated[tuple[fields.Text, ...], fields.one_or_many] = Field(
        default=(), description="Host names that it answers to, beyond `localhost` and the one in `listen`."
    )
    session: fields.Duration = Field(default=8 * 3600.0, description="How long an operator stays logged in.")

    @model_validator(mode="after")
    def _whole_identity(self) -> Self:
        if (self.cert is None) != (self.key is None):
            raise ValueError("give both cert and key, or neither")
        return self
