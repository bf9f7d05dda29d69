"""Runs the gate: starts it, keeps it current, and stops it cleanly."""

import asyncio
import contextlib
import dataclasses
import gc
import logging
import signal
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from pathlib import Path
from socket import socket
from typing import Any, Final

import uvloop

from sqlgate.catalog.reader import CatalogReader
from sqlgate.errors import SqlgateError
from sqlgate.integrity.fit import check_fit
from sqlgate.ledger.records import Event
from sqlgate.ledger.writer import Ledger
from sqlgate.policy.file import LoadedPolicy, load
from sqlgate.policy.model import Policy
from sqlgate.policy.reloading import READ_AT_START
from sqlgate.server import recovery
from sqlgate.server.console_process import keep_console
from sqlgate.server.gate import Gate
from sqlgate.server.idling import Idling
from sqlgate.server.login import LoginHandler
from sqlgate.server.supervisor import keep_running
from sqlgate.server.upkeep import Upkeep
from sqlgate.store.store import Store
from sqlgate.wire.conninfo import Upstream
from sqlgate.wire.listener import Listener, bind
from sqlgate.wire.tls import ServerTls

log: Final = logging.getLogger(__name__)
_TICK_SECONDS: Final = 0.25
_GC_THRESHOLD: Final = 20_000  # above a statement's parse tree, which is freed without the collector
_DRAIN_SECONDS: Final = 3.0


Job = Callable[[], None]
Adviser = Callable[[Gate], Awaitable[None]]


async def serve(loaded: LoadedPolicy, workers: int, advise: Adviser, console: Job) -> None:
    """Until SIGTERM or SIGINT. One worker runs in this process; several, and the console, in their own."""
    if problem := loaded.policy.exposure_problem():
        raise SqlgateError(problem)
    with contextlib.ExitStack() as resources:
        if loaded.policy.store:
            from sqlgate.server.collecting import collecting  # only a shared store needs its imports

            resources.enter_context(collecting(loaded.policy))
        await _supervise(loaded, workers, advise, console)


@contextlib.asynccontextmanager
async def trial(loaded: LoadedPolicy) -> AsyncIterator[Policy]:
    """A gate on a free loopback port, whose ledger and store are thrown away. Yields its policy."""
    with tempfile.TemporaryDirectory(prefix="sqlgate-") as folder:
        sockets, stop, is_ready = bind("127.0.0.1", 0), asyncio.Event(), asyncio.Event()
        own = {"listen": f"127.0.0.1:{sockets[0].getsockname()[1]}", "state_dir": Path(folder)}
        policy = loaded.policy.model_copy(update=own | dict.fromkeys(("store", "webhook", "shadow_policy")))

        async def started(_: Gate) -> None:
            is_ready.set()

        work = asyncio.create_task(_work(dataclasses.replace(loaded, policy=policy), sockets, 0, 1, started, stop))
        work.add_done_callback(lambda _: is_ready.set())
        try:
            await is_ready.wait()
            if work.done():
                work.result()
            yield policy
        finally:
            stop.set()
            await work


async def _supervise(loaded: LoadedPolicy, workers: int, advise: Adviser, console: Job) -> None:
    sockets, stop = bind(*loaded.policy.address), _on_signal(signal.SIGTERM, signal.SIGINT)
    jobs: dict[str, Job] = {}
    if workers > 1:
        fixed = {key: getattr(loaded.policy, key) for key in READ_AT_START}
        for number in range(workers):
            jobs[f"worker {number}"] = partial(_work_in_child, loaded.path, fixed, sockets, number, workers, advise)
        gc.enable()
    children = [asyncio.create_task(keep_running(name, job)) for name, job in jobs.items()]
    children.append(asyncio.create_task(keep_console(loaded, console)))
    main = asyncio.create_task(stop.wait() if workers > 1 else _work(loaded, sockets, 0, 1, advise, stop))
    await asyncio.wait([main, *children], return_when=asyncio.FIRST_COMPLETED)
    stop.set()
    while workers > 1 and sockets:  # or new connections would queue up while the workers drain
        sockets.pop().close()
    for child in children:
        child.cancel()
    for ending in await asyncio.gather(main, *children, return_exceptions=True):
        if isinstance(ending, Exception):
            raise ending


def _on_signal(*numbers: signal.Signals) -> asyncio.Event:
    event = asyncio.Event()
    for number in numbers:
        asyncio.get_running_loop().add_signal_handler(number, event.set)
    return event


def _work_in_child(
    config: Path, fixed: dict[str, Any], sockets: list[socket], number: int, workers: int, advise: Adviser
) -> None:
    """One that is started again takes today's rules, but the same database and store as the others."""
    loaded = load(config)
    loaded = dataclasses.replace(loaded, policy=loaded.policy.model_copy(update=fixed))

    async def work() -> None:
        await _work(loaded, sockets, number, workers, advise, _on_signal(signal.SIGTERM))

    uvloop.run(work())


async def _work(
    loaded: LoadedPolicy, sockets: list[socket], number: int, workers: int, advise: Adviser, stop: asyncio.Event
) -> None:
    policy = loaded.policy
    gc.set_threshold(_GC_THRESHOLD)
    tls = ServerTls(policy.tls.cert, policy.tls.key) if policy.tls else None
    with contextlib.ExitStack() as resources:
        reader = CatalogReader(Upstream.parse(policy.upstream, policy.password_command))
        resources.callback(reader.close)
        store = resources.enter_context(Store(policy))
        ledger = Ledger(policy.state_dir, f"gate-{number}", commits=True)
        resources.callback(ledger.close)
        check_fit(policy, await reader.refresh())
        ledger.append(
            Event(
                event="start",
                facts={"upstream": reader.connection.upstream.describe(), "database": reader.connection.identity},
            )
        )
        gate = Gate(loaded, ledger, store, reader)
        resources.callback(gate.admission_pool.close)
        await recovery.settle(gate, ledger, gate.unsettled)
        await ledger.sync()
        if number == 0:
            await recovery.settle_retired_workers(gate, workers)
            await advise(gate)
        logins = LoginHandler(gate, tls, require_tls=bool(tls) and not policy.allow_plaintext)
        upkeep = Upkeep(gate, is_first=number == 0)
        store.hurry(policy.store_timeout)
        listener = Listener(sockets, lambda sock: gate.bridge(logins.welcome(sock)))
        gc.freeze()  # the catalog and the modules are here to stay; scanning them would cost every session
        gc.enable()
        log.info("listening on %s, guarding %s", policy.listen, reader.connection.upstream.describe())
        chores = [
            asyncio.create_task(gate.bridge(_repeat(chore)))
            for chore in (
                partial(_keep_house, gate, logins),
                partial(_follow_store, gate, logins),
                partial(_follow_database, gate, logins.idling),
                reader.connection.probe_pooler,
                logins.cancel_router.answer,
                upkeep.tend_store,
                upkeep.watch_disk,
                upkeep.apply_retention,
            )
        ]
        await stop.wait()
        listener.close()
        await gate.bridge(_shut_down(gate, logins))
        for chore in chores:
            chore.cancel()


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


async def _keep_house(gate: Gate, logins: LoginHandler) -> None:
    now = time.monotonic()
    for connection in list(logins.cancel_router.connections.values()):
        connection.check_stalls(now)
    await gate.ledger.sync()


async def _follow_store(gate: Gate, logins: LoginHandler) -> None:
    await logins.idling.wake_for_policy()
    gate.poll()
    gate.save()


async def _follow_database(gate: Gate, idling: Idling) -> None:
    gate.witness.close_unused()
    if await idling.is_idle():
        return
    if gate.catalog_check_is_due():
        await asyncio.shield(gate.refresh_catalog())
    await recovery.settle(gate, gate.ledger, gate.unsettled)
    await gate.measurement_strategy.recount(gate.reader)


async def _shut_down(gate: Gate, logins: LoginHandler) -> None:
    """Statements under way get a moment to end. Whatever is then still open is rolled back."""
    connections, deadline = logins.cancel_router.connections, time.monotonic() + _DRAIN_SECONDS
    while connections:
        late = time.monotonic() > deadline
        for connection in list(connections.values()):
            if late or not connection.is_busy:
                connection.close("terminating connection because sqlgate is shutting down", "57P01")
        await asyncio.sleep(0.001)
    logins.close()
    await gate.finish_tasks()
    gate.witness.close_unused(0)
    with contextlib.suppress(SqlgateError, TimeoutError):  # or else at the next start
        await asyncio.wait_for(recovery.settle(gate, gate.ledger, gate.unsettled), 2)
    with contextlib.suppress(SqlgateError):
        gate.save()
    gate.ledger.append(Event(event="stop"))
    log.info("stopped")
