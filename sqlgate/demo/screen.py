"""How the demo looks."""

from collections.abc import Iterable, Mapping
from typing import Any, Final

from rich.console import Console, RenderableType
from rich.padding import Padding
from rich.syntax import Syntax
from rich.table import Column, Table
from rich.text import Text

_WIDEST: Final = 110
_COLOURS: Final = {
    "read": "green",
    "committed": "green",
    "verified": "green",
    "denied": "red",
    "caught": "red",
    "rolled_back": "yellow",
    "held": "yellow",
}


class Screen:
    def __init__(self) -> None:
        self._console = Console(highlight=False, markup=False, emoji=False)
        self._console.width = min(self._console.width, _WIDEST)

    def heading(self, title: str) -> None:
        self._console.print()
        self._console.rule(Text(title, "bold"), align="left", style="dim")

    def say(self, text: str) -> None:
        self._indented(Text(text))

    def to_copy(self, text: str) -> None:
        """Unwrapped, so that it can be pasted."""
        self._console.print(Text(f"  {text}", "cyan"), soft_wrap=True)

    def policy(self, toml: str) -> None:
        self._indented(Syntax(toml.strip(), "toml", theme="ansi_dark", word_wrap=True))

    def typed(self, prompt: str, text: str) -> None:
        self._console.print()
        self._indented(Text.assemble((f"{prompt} ", "dim"), (text, "cyan")))

    def result(self, outcome: str, text: str) -> None:
        grid = Table.grid(Column(width=13), Column(overflow="fold"))
        grid.add_row(_outcome(outcome), Text(text))
        self._indented(grid)

    def ledger(self, rows: Iterable[Mapping[str, Any]]) -> None:
        table = Table.grid(Column(no_wrap=True), Column(no_wrap=True), Column(), padding=(0, 2))
        for row in rows:
            changes = [
                f"{op} {n} in {name.removeprefix('public.')}"
                for name, ops in row["delta"].items()
                for op, n in ops.items()
                if n
            ]
            statement = Text(row["sql"])
            if notes := ", ".join(filter(None, [row["reason"] and f"rule {row['rule']}", *changes])):
                statement.append(f"\n{notes}", "dim")
            table.add_row(Text(row["id"], "dim"), _outcome(row["outcome"]), statement)
        self._indented(table)

    def _indented(self, content: RenderableType) -> None:
        self._console.print(Padding(content, (0, 0, 0, 2), expand=False))


def _outcome(outcome: str) -> Text:
    return Text(outcome.replace("_", " "), f"bold {_COLOURS.get(outcome, 'red')}")
