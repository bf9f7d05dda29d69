"""The two ways in which sqlgate says no: to its owner, and to an agent."""


class SqlgateError(Exception):
    """Something that the owner must put right. The message is complete, and holds no secret."""


class Refusal(Exception):
    """A verdict against an agent's request. It reaches the agent as a Postgres error."""

    def __init__(
        self, rule: str, message: str, hint: str = "", sqlstate: str = "42501", position: int | None = None
    ) -> None:
        super().__init__(rule, message, hint, sqlstate, position)
        self.rule = rule
        self.message = message
        self.hint = hint
        self.sqlstate = sqlstate
        self.position = position  # a byte offset into the statement

    @property
    def is_mistake(self) -> bool:
        """Postgres would have refused it too."""
        return self.rule == "syntax" or self.rule.endswith(".unknown")

    def __str__(self) -> str:
        return self.message
