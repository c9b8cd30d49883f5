"""Chat rooms over WebSockets and server-sent events, whichever worker each client reaches.

uvicorn rooms:app --workers 4
curl -N localhost:8000/rooms/lobby/events &
curl localhost:8000/rooms/lobby -d hello
"""

import asyncio
import contextlib
import json
import os
from collections.abc import AsyncIterator

from fastapi import FastAPI, Request, WebSocket, WebSocketDisconnect
from fastapi.responses import StreamingResponse

import libpubsub

broker = libpubsub.Broker.connect(os.environ.get("BUS_URL", "ipc://rooms"), after_fork="rejoin")
app = FastAPI()


@contextlib.asynccontextmanager
async def joined(room: str) -> AsyncIterator[libpubsub.Mailbox[str]]:
    # A client that falls 1 MiB behind loses its oldest messages, and holds up nobody.
    async with broker.mailbox(max_bytes=1 << 20, overflow="drop_oldest", decode=True) as mailbox:
        mailbox.subscribe(f"room:{room}")
        await mailbox.aflush()  # every worker now knows
        yield mailbox


async def say(room: str, text: str) -> None:
    await broker.apublish(f"room:{room}", json.dumps({"text": text}))


def greeting() -> str:
    return json.dumps({"worker": os.getpid()})


@app.post("/rooms/{room}", status_code=204)
async def post(room: str, request: Request) -> None:
    await say(room, (await request.body()).decode(errors="replace"))


@app.get("/rooms/{room}/events")
async def events(room: str) -> StreamingResponse:
    async def stream() -> AsyncIterator[str]:
        async with joined(room) as mailbox:
            yield f"data: {greeting()}\n\n"
            async for message in mailbox:
                yield f"data: {message.data}\n\n"  # JSON has no line break to end the event early

    return StreamingResponse(stream(), media_type="text/event-stream")


@app.websocket("/rooms/{room}")
async def chat(room: str, socket: WebSocket) -> None:
    async def forward(mailbox: libpubsub.Mailbox[str]) -> None:
        with contextlib.suppress(WebSocketDisconnect):
            await socket.send_text(greeting())
            async for message in mailbox:
                await socket.send_text(message.data)

    async with joined(room) as mailbox:
        await socket.accept()
        forwarding = asyncio.create_task(forward(mailbox))
        try:
            async for text in socket.iter_text():
                await say(room, text)
        finally:
            forwarding.cancel()
