"""Runs the gate: starts it, keeps it current, and stops it cleanly."""

import asyncio
import contextlib
import gc
import logging
import signal
import time
from collections.abc import Awaitable, Callable
from typing import Final

from sqlgate.catalog.reader import CatalogReader
from sqlgate.errors import SqlgateError
from sqlgate.ledger.records import Event
from sqlgate.ledger.writer import Ledger
from sqlgate.policy.file import LoadedPolicy
from sqlgate.policy.privacy.rules import check_rules
from sqlgate.proxy import recovery
from sqlgate.proxy.gate import Gate
from sqlgate.proxy.login import Door
from sqlgate.store.sqlite import Store
from sqlgate.wire.conninfo import Upstream
from sqlgate.wire.listener import listen
from sqlgate.wire.tls import ServerTls

log: Final = logging.getLogger(__name__)
_TICK_SECONDS: Final = 0.25


async def serve(loaded: LoadedPolicy, on_start: Callable[[Gate], Awaitable[None]]) -> None:
    """Until SIGTERM or SIGINT."""
    policy = loaded.policy
    if problem := policy.exposure_problem():
        raise SqlgateError(problem)
    tls = ServerTls(policy.tls.cert, policy.tls.key) if policy.tls else None
    stop = asyncio.Event()
    with contextlib.ExitStack() as resources:
        reader = CatalogReader(Upstream.parse(policy.upstream, policy.password_command))
        resources.callback(reader.close)
        store = resources.enter_context(Store(policy.state_dir))
        ledger = Ledger(policy.state_dir, "gate-0")
        resources.callback(ledger.close)
        check_rules(policy, await reader.refresh())
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
        ledger.append(Event(event="start", facts={"upstream": reader.upstream.describe()}))
        gate = Gate(loaded, ledger, store, reader)
        resources.callback(gate.analyst.close)
        await recovery.settle(gate)
        await ledger.sync()
        await on_start(gate)
        door = Door(gate, tls, require_tls=bool(tls) and not policy.allow_plaintext)
        listener = await listen(*policy.address, door.welcome)
        gc.freeze()  # the catalog and the modules are here to stay; scanning them would cost every session
        log.info("listening on %s, guarding %s", policy.listen, reader.upstream.describe())
        chores = [
            asyncio.create_task(_repeat(lambda: _keep_house(gate, door))),
            asyncio.create_task(_repeat(lambda: _follow_database(gate))),
        ]
        await stop.wait()
        listener.close()
        for chore in chores:
            chore.cancel()
        await _shut_down(gate, door)


async def _repeat(chore: Callable[[], Awaitable[None]]) -> None:
    problem = ""
    while True:
        await asyncio.sleep(_TICK_SECONDS)
        try:
            await chore()
            problem = ""
        except Exception as error:
            if str(error) != problem:
                log.error("%s", error, exc_info=not isinstance(error, SqlgateError))
            problem = str(error)


async def _keep_house(gate: Gate, door: Door) -> None:
    gate.poll()
    now = time.monotonic()
    for connection in list(door.connections.values()):
        connection.check_stalls(now)
    gate.save()
    await gate.ledger.sync()


async def _follow_database(gate: Gate) -> None:
    if gate.catalog_check_is_due():
        await asyncio.shield(gate.refresh_catalog())
    await recovery.settle(gate)


async def _shut_down(gate: Gate, door: Door) -> None:
    for connection in list(door.connections.values()):
        connection.close("terminating connection because sqlgate is shutting down", "57P01")
    await gate.finish_tasks()
    with contextlib.suppress(SqlgateError, TimeoutError):  # or else at the next start
        await asyncio.wait_for(recovery.settle(gate), 2)
    gate.save()
    gate.ledger.append(Event(event="stop"))
    log.info("stopped")
