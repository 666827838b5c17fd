"""The public port. It serves the Fleet API to enrolled devices, and has no other route."""

import asyncio
import itertools
import ssl
from typing import Any

import uvicorn
from google.protobuf.message import DecodeError
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

from deploy import flower_internals as flower
from deploy import wire
from deploy.home import Home
from deploy.server.fleet import ENDPOINTS, Call
from deploy.server.superlink import SuperLink
from deploy.wire import Cause, Denied

MAX_BODY = 6 << 20
"""Flower cuts arrays into pieces of at most 5 MiB."""
FIRST_CALL_SECONDS = 30.0
_WRITE = 1 << 17


class Front:
    """An ASGI application. A path is looked up whole and as it was sent, never decoded or split."""

    def __init__(self, link: SuperLink) -> None:
        self.link = link

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            response = await self._answer(Request(scope, receive))
        except ClientDisconnect:
            return
        except asyncio.CancelledError:  # The server is ending, and a device is to try again.
            response = Response(status_code=503)
        except Denied as denial:
            # Flower's own form of an error, which a stock SuperNode prints.
            body = {"code": denial.cause, "detail": str(denial)}
            stay = denial.cause is Cause.NOT_WANTED
            headers = {} if stay else {"connection": "close"}
            response = JSONResponse(body, denial.cause.status, headers)
        start = {"status": response.status_code, "headers": response.raw_headers}
        await send({"type": "http.response.start", **start})
        # Each connection's TLS buffer keeps the size of the largest write that it has seen.
        for offset in range(0, len(response.body) or 1, _WRITE):
            piece = response.body[offset : offset + _WRITE]
            more = offset + _WRITE < len(response.body)
            await send({"type": "http.response.body", "body": piece, "more_body": more})

    async def _answer(self, request: Request) -> Response:
        path = request.scope["raw_path"].decode("latin-1")
        if request.method != "POST" or path not in ENDPOINTS or request.scope["query_string"]:
            raise Denied(
                Cause.NOT_SERVED,
                "refused: this port serves enrolled devices only; devices are enrolled and runs "
                "submitted with fl-deploy, on the server itself",
            )
        device = self.link.devices.admit(request.headers)
        call = Call(self.link, device, request.headers, request.receive)
        body = await _body(request)
        if wire.BATCH in request.headers:
            content = await _serve_batch(call, path, body)
        else:
            content = await _serve(call, path, body)
        errand = self.link.errands.get(device.node_id)
        headers = {wire.WANTED: errand.ticket if errand and not errand.lost else ""}
        return Response(content, 200, headers, flower.PROTOBUF_MEDIA_TYPE)


async def _serve(call: Call, path: str, body: bytes) -> bytes:
    try:
        question: Any = flower.PROTOBUF_REQUEST_TYPES["POST", path].FromString(body)
    except DecodeError:
        raise Denied(Cause.MALFORMED, "the body is not this call's protobuf") from None
    if hasattr(question, "node"):
        # The key says who is calling, whatever the body claims.
        question.node.node_id = call.device.node_id
    return bytes((await ENDPOINTS[path](call, question)).SerializeToString())


async def _serve_batch(call: Call, path: str, body: bytes) -> bytes:
    if not path.endswith("-object"):
        raise Denied(Cause.MALFORMED, "only objects travel in batches")
    answers, size = [], 0
    for part in itertools.islice(wire.unpacked(body), wire.BATCH_CALLS):
        answers.append(await _serve(call, path, part))
        if (size := size + len(answers[-1])) > wire.BATCH_BYTES:
            break
    return wire.packed(answers)


async def _body(request: Request) -> bytes:
    too_large = Denied(Cause.TOO_LARGE, f"a call carries at most {MAX_BODY >> 20} MiB")
    if int(request.headers.get("content-length", 0)) > MAX_BODY:
        raise too_large
    parts, size = [], 0
    async for part in request.stream():
        if (size := size + len(part)) > MAX_BODY:
            raise too_large
        parts.append(part)
    return b"".join(parts)


class _Http(H11Protocol):
    """Uvicorn would keep a connection that never makes a call for ever.

    A stranger's first call is refused and closes its connection, so no stranger's lasts.
    """

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.loop.call_later(FIRST_CALL_SECONDS, self._drop_if_silent)

    def _drop_if_silent(self) -> None:
        if not self.cycle:
            self.transport.abort()


def web_server(link: SuperLink, home: Home) -> tuple[uvicorn.Server, ssl.SSLContext]:
    """The server of the public port, and the TLS context into which a renewal is loaded."""
    config = uvicorn.Config(
        Front(link),
        http=_Http,
        ws="none",
        lifespan="off",
        ssl_certfile=home.server_pem,
        proxy_headers=False,
        server_header=False,
        access_log=False,
        log_config=None,
        log_level="error",
        timeout_keep_alive=int(6 * wire.POLL_SECONDS),
        timeout_graceful_shutdown=1,
    )
    config.load()
    assert config.ssl is not None
    config.ssl.minimum_version = ssl.TLSVersion.TLSv1_3
    return uvicorn.Server(config), config.ssl
