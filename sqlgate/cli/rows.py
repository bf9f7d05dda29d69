"""`sqlgate ledger rows`: the rows that one transaction changed."""

from pathlib import Path

import click
from msgspec import structs

from sqlgate.cli.common import json_option, note, print_rows, printable
from sqlgate.cli.ledger_options import own_policy, state_option
from sqlgate.ledger.operator import record_action


@click.command()
@click.argument("record")
@state_option
@click.option("--unmasked", is_flag=True, help="Show the values that the agent's masks hide. This is recorded.")
@json_option
def rows(state_dir: Path, record: str, unmasked: bool, as_json: bool) -> None:
    """The rows that a transaction changed, before and after. RECORD is the id of any of its statements."""
    from sqlgate.rows import masking, showing, store

    (transaction,) = store.find(state_dir, [record.strip()])
    try:
        kept = store.read(state_dir, transaction)
    except store.NotKept as error:
        if error.cause == "damaged":
            raise click.ClickException(printable(str(error))) from None
        raise
    if unmasked:
        record_action(state_dir, "ledger rows", transaction.agent, record=transaction.id, unmasked=True)
    elif (policy := own_policy(state_dir)) and (agent := policy.agents.get(transaction.agent)):
        kept.masks = masking.tightened(kept.masks, kept.rows, agent)
    gaps, shown = kept.rows.gaps, showing.shown(kept, "unmasked" if unmasked else "operator")
    if as_json:
        print_rows((structs.asdict(row) | {"complete": row.table not in gaps} for row in shown), as_json)
    else:
        for row in shown:
            click.echo(printable(showing.line(row)))
    if transaction.outcome == "unknown":
        note(f"Warning: the ledger does not say whether {transaction.id} committed.")
    for table, gap in gaps.items():
        note(f"Warning: the rows of {table} are incomplete: {gap}.")
    if not (gaps or any(table.pairs for table in kept.rows.tables)):
        note(f"{transaction.id} left every row as it was.")
