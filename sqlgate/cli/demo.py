"""`sqlgate demo`."""

import sys

import click

from sqlgate.cli.common import note
from sqlgate.demo.gate import isolate_process
from sqlgate.demo.story import Differs, play

_INTERRUPTED = 130  # as a shell reports it


@click.command()
@click.option("--keep", is_flag=True, help="Leave the gate and the database up until Ctrl-C.")
def demo(keep: bool) -> None:
    """Watch an agent be allowed, denied, rolled back, stopped and undone, on a throwaway database.

    Exits 1 if anything turns out otherwise than described.
    """
    isolate_process()
    try:
        play(keep)
    except Differs as difference:
        note(f"The demo went wrong: {difference}")
        sys.exit(1)
    except KeyboardInterrupt:
        sys.exit(_INTERRUPTED)
