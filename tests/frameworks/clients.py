"""Clients of applications that greet each with their worker's process id."""

import json

import requests
import websocket

from servers import PATIENCE


class WebSocket:
    def __init__(self, address):
        self._socket = websocket.create_connection(f"ws://{address}", PATIENCE, http_no_proxy=["127.0.0.1"])
        self.greeting = self.receive()
        self.worker = self.greeting["worker"]

    def send(self, value):
        self._socket.send(json.dumps(value))

    def receive(self):
        return json.loads(self._socket.recv())

    def close(self):
        self._socket.shutdown()


def http(method, address, **options):
    with requests.Session() as session:
        session.trust_env = False
        response = session.request(method, f"http://{address}", timeout=PATIENCE, **options)
    response.raise_for_status()
    return response


class EventStream:
    def __init__(self, address):
        self._response = http("GET", address, stream=True)
        self._lines = filter(None, self._response.iter_lines(chunk_size=None))
        self.worker = self.receive()["worker"]

    def receive(self):
        return json.loads(next(self._lines).removeprefix(b"data: "))

    def close(self):
        self._response.close()
