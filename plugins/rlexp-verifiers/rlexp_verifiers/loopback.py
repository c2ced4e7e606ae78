"""A small HTTP server for this machine alone."""

import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

from aiohttp import web


@asynccontextmanager
async def serve(route: str, handle: Callable[[web.Request], Awaitable[web.Response]]) -> AsyncIterator[str]:
    """Yields its address."""
    app = web.Application(client_max_size=1 << 30)  # the gateway has the limit
    app.router.add_post(route, handle)
    server = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=1)
    await server.setup()
    try:
        listener = socket.create_server(("127.0.0.1", 0))
        await web.SockSite(server, listener, backlog=1024).start()
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"
    finally:
        await server.cleanup()
