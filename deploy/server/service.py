"""`fl-deploy server`: serve devices, and carry every submitted run to its end."""

import asyncio
import contextlib
import inspect
import logging
import shutil
import signal
import socket
import ssl
import time
from multiprocessing.connection import Connection

import uvicorn

from deploy import children
from deploy.address import Address
from deploy.home import Home
from deploy.jobs import Job, Outcome
from deploy.presence import Presence
from deploy.server.devices import Devices
from deploy.server.front import web_server
from deploy.server.spool import Spool
from deploy.server.superlink import SuperLink
from deploy.storage import exclusive
from fl_app.errors import UserError, describe

log = logging.getLogger(__name__)

_TICK = 0.2
_SECONDS_TO_STOP = 20.0
MAX_CRASHES = 4
"""A ServerApp that dies this often with no round finished is not started again."""


def serve(home: Home, listen: Address | None) -> None:
    """Run until interrupted. By default, listen on every interface that the address needs."""
    with (
        exclusive(home.server_lock, f"a server is already running for {home.path}"),
        _listener(home.server, listen) as listener,
    ):
        try:
            asyncio.run(_serve(home, listener))
        finally:
            shutil.rmtree(home.spool, ignore_errors=True)


def _listener(public: Address, listen: Address | None) -> socket.socket:
    if listen is None and public.is_loopback:
        listen = Address("::1" if public.host == "::1" else "127.0.0.1", public.port)
    listen = listen or Address("::" if socket.has_dualstack_ipv6() else "0.0.0.0", public.port)
    try:
        listener = socket.create_server(
            (listen.host, listen.port),
            family=socket.AF_INET6 if ":" in listen.host else socket.AF_INET,
            dualstack_ipv6=listen.host == "::",
        )
    except OSError as error:
        raise UserError(f"cannot listen on {listen}: {error.strerror}") from None
    # Accepted sockets inherit it. Without it, each answer waits 40 ms between head and body.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    log.info("listening on %s; devices connect to %s", listen, public)
    return listener


async def _serve(home: Home, listener: socket.socket) -> None:
    link = SuperLink(Devices(home), Spool(home.spool))
    server, tls = web_server(link, home)
    # Uvicorn raises the signal again once it has shut down, and that must not cut the rest short.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, server.handle_exit)
    tasks = [
        asyncio.create_task(work)
        for work in (
            server.serve([listener]),
            _take_jobs(home, link),
            _keep_house(link, server, tls),
        )
    ]
    done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    done.pop().result()


async def _keep_house(link: SuperLink, server: uvicorn.Server, tls: ssl.SSLContext) -> None:
    """Follow enrolments and renewals, and publish who is there."""
    home = link.devices.home
    certificate, published, due = home.server_pem.read_bytes(), Presence(), 0.0
    while True:
        link.devices.refresh()
        if server.should_exit:  # It waits for the polls that it holds.
            for device in link.devices.by_id.values():
                device.news.set()
        if (renewed := home.server_pem.read_bytes()) != certificate:
            tls.load_cert_chain(home.server_pem)
            certificate = renewed
            log.info("using the renewed certificate")
        presence = link.devices.presence()
        changed = _states(presence).items() - _states(published).items()
        for node, state in changed:
            log.info("%s: %s", link.devices.by_id[node].enrolment.name, state)
        if changed or (presence != published and time.monotonic() > due):
            # A full disk must not take the server down with it.
            with contextlib.suppress(OSError):
                await asyncio.to_thread(presence.write, home.presence)
            published, due = presence, time.monotonic() + 5
        await asyncio.sleep(_TICK)


def _states(presence: Presence) -> dict[int, str]:
    return {
        node: ("online" if seen.online else "offline") + (seen.problem and f"; {seen.problem}")
        for node, seen in presence.devices.items()
    }


async def _take_jobs(home: Home, link: SuperLink) -> None:
    while True:
        if job := Job.current(home):
            log.info("run %s: started", job.name)
            try:
                outcome = await _carry(job, link)
            except (UserError, OSError) as error:
                outcome = Outcome(state="failed", reason=describe(error))
            job.end(outcome)
            log.info(
                "run %s: %s", job.name, ": ".join(filter(None, [outcome.state, outcome.reason]))
            )
        await asyncio.sleep(_TICK)


async def _carry(job: Job, link: SuperLink) -> Outcome:
    """Run a job's ServerApp, and again from its checkpoint if it is killed."""
    crashes, reached = 0, -1
    while not job.must_stop:
        ending = await _attempt(job, link)
        if isinstance(ending, Outcome):
            return ending
        crashes = 1 + (crashes if job.progress().round == reached else 0)
        reached = job.progress().round
        if crashes == MAX_CRASHES:
            reason = f"the ServerApp died {crashes} times in one round, last with status {ending}"
            return Outcome(state="failed", reason=f"{reason}; is the server out of memory?")
        log.warning("run %s: the ServerApp died with status %d", job.name, ending)
    return Outcome(state="stopped")


async def _attempt(job: Job, link: SuperLink) -> Outcome | int:
    """How one ServerApp ended, or its exit status if it died without a word."""
    guarded = job.config().privacy.mode in ("local", "record")
    task = link.open_run(job.bundle(), stock_welcome=not guarded)
    process, channel = children.spawn_connected(
        "deploy.server.serverapp", link.devices.home.path, job.path, link.run_id, task
    )
    answering = asyncio.create_task(_answer(channel, link))
    try:
        while not answering.done() and not job.must_stop:
            await asyncio.wait([answering], timeout=_TICK)
        if not answering.done():
            # It sees the request too, and stops between two steps.
            await asyncio.wait([answering], timeout=_SECONDS_TO_STOP)
    finally:
        children.end(process)
        await asyncio.wait([answering])
        channel.close()
        link.close_run()
    return answering.result() or process.returncode


async def _answer(channel: Connection, link: SuperLink) -> Outcome | None:
    """Serve the ServerApp's calls, until it says how the run ended or is gone."""
    with contextlib.suppress(EOFError, ConnectionError):
        while not isinstance(call := await asyncio.to_thread(channel.recv), Outcome):
            name, *arguments = call
            result = getattr(link, name)(*arguments)
            result = await result if inspect.isawaitable(result) else result
            await asyncio.to_thread(channel.send, result)
        return call
    return None
