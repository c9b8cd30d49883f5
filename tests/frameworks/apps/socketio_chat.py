"""One chat server for each of python-socketio's modes."""

import os

import socketio

from libpubsub.contrib.socketio import AsyncManager, Manager

URL = os.environ["BUS_URL"]


def wsgi(mode):
    server = socketio.Server(async_mode=mode, client_manager=Manager(URL), async_handlers=False)
    # With --preload, the workers inherit a manager that has connected.
    server.emit("said", "loading", to="nobody")

    @server.event
    def connect(sid, environ):
        server.enter_room(sid, "chat*")

    @server.event
    def worker(sid):
        return os.getpid()

    @server.event
    def say(sid, data):
        server.emit("said", data, to="chat*")

    @server.event
    def ask(sid, other):
        server.emit("question", to=other, callback=lambda answer: server.emit("said", answer, to=sid))

    return socketio.WSGIApp(server)


def asgi():
    server = socketio.AsyncServer(async_mode="asgi", client_manager=AsyncManager(URL), async_handlers=False)

    @server.event
    async def connect(sid, environ):
        await server.enter_room(sid, "chat*")

    @server.event
    async def worker(sid):
        return os.getpid()

    @server.event
    async def say(sid, data):
        await server.emit("said", data, to="chat*")

    @server.event
    async def ask(sid, other):
        async def answered(answer):
            await server.emit("said", answer, to=sid)

        await server.emit("question", to=other, callback=answered)

    return socketio.ASGIApp(server)
