"""Serving a broker to Redis's clients."""

import asyncio
import gc
import queue
import socket
import weakref
from pathlib import Path
from typing import Any

import pytest
import redis
import redis.asyncio

import libpubsub
from libpubsub import Broker, Message, ServerTotals
from support import PATIENCE, eventually, ignore, run_script


@pytest.mark.parametrize("settings", [{}, {"protocol": 2}, {"protocol": 3}], ids=str)
def test_redis_py_exchanges_messages_both_ways(broker: Broker, settings: dict[str, int]) -> None:
    heard: queue.Queue[Message] = queue.Queue()
    broker.subscribe("in", heard.put)
    with redis.Redis("127.0.0.1", broker.listen(0).port, **settings) as peer, peer.pubsub() as listening:
        listening.subscribe("out")
        listening.psubscribe("o*")
        assert [listening.get_message(timeout=PATIENCE)["data"] for _ in range(2)] == [1, 2]
        assert (peer.ping(), peer.pubsub_numsub("in", "out"), peer.pubsub_numpat()) == (
            True,
            [(b"in", 1), (b"out", 1)],
            1,
        )

        assert peer.publish("in", b"\0\xff") == 1
        assert heard.get(timeout=PATIENCE) == Message("in", b"\0\xff")

        assert broker.publish("out", b"\r\n") == 2
        messages = [listening.get_message(timeout=PATIENCE) for _ in range(2)]
        assert [(message["pattern"], message["data"]) for message in messages] == [(None, b"\r\n"), (b"o*", b"\r\n")]
    eventually(lambda: broker.channels() == ["in"])


def test_async_redis_py_can_share_a_loop_with_the_broker_that_serves_it(broker: Broker) -> None:
    async def main() -> Message | None:
        async with broker.mailbox() as box, redis.asyncio.Redis(host="127.0.0.1", port=broker.listen(0).port) as peer:
            box.subscribe("a")
            reader = asyncio.create_task(box.aget(PATIENCE))
            assert await peer.publish("a", "x") == 1
            return await reader

    assert asyncio.run(main()) == Message("a", b"x")


def test_a_password_is_enforced_on_a_unix_socket(broker: Broker, tmp_path: Path) -> None:
    path = str(tmp_path / "s")
    server = broker.listen(f"unix:{path}", password="sesame")
    assert (server.port, repr(server)) == (None, "<libpubsub.Server port=None connections=0>")
    with redis.Redis(unix_socket_path=path, password="sesame") as peer:
        assert peer.publish("a", "") == 0
    with pytest.raises(libpubsub.AuthError):
        Broker.connect(f"unix://{path}?pass=wrong")


def test_limits_reach_the_server_and_totals_count_connections(broker: Broker) -> None:
    server = broker.listen("127.0.0.1:0", max_connections=1, max_subscriptions=1)
    with socket.create_connection(("127.0.0.1", server.port), PATIENCE) as first, first.makefile("rb") as replies:
        first.sendall(b"SUBSCRIBE a\r\nSUBSCRIBE b\r\n")
        assert [replies.readline() for _ in range(7)][-1].startswith(b"-ERR")
        with socket.create_connection(("127.0.0.1", server.port), PATIENCE) as second:
            assert second.recv(100).startswith(b"-ERR")
        eventually(lambda: server.totals() == ServerTotals(connections=1, accepted=1, refused=1, overflowed=0))


def test_closing_a_server_or_its_broker_frees_the_port(broker: Broker) -> None:
    with broker.listen(0) as first, pytest.raises(libpubsub.ListenError, match="in use"):
        broker.listen(first.port)
    first.close()
    second = broker.listen(first.port)
    capsule = broker.capsule()
    broker.close()
    assert (first.closed, second.closed, repr(second)) == (True, True, "<libpubsub.Server closed>")
    with Broker.attach(capsule) as other:
        assert other.listen(first.port).port == first.port


def test_a_listening_broker_lives_while_it_has_clients() -> None:
    client = weakref.ref(Broker().subscribe("a", ignore).broker.listen(0)._broker.subscribe("b", ignore))
    gc.collect()
    broker = client().broker
    assert broker.totals().clients == 3
    broker.close()

    server = weakref.ref(Broker().listen(0))
    gc.collect()
    assert server() is None


@pytest.mark.parametrize(
    ("error", "text", "address", "options"),
    [
        (TypeError, "address must be", None, {}),
        (TypeError, "password must be", 0, {"password": 1}),
        (ValueError, "password must have", 0, {"password": ""}),
        (ValueError, "max_connections must be", 0, {"max_connections": 0}),
        (ValueError, "max_total_bytes must be", 0, {"max_total_bytes": 0}),
        (ValueError, "auth_timeout must be", 0, {"auth_timeout": 0}),
        (libpubsub.AddressError, "70000", 70_000, {}),
    ],
)
def test_bad_arguments_are_named(broker: Broker, error: Any, text: str, address: Any, options: Any) -> None:
    with pytest.raises(error, match=text):
        broker.listen(address, **options)


def test_a_connected_broker_cannot_listen(broker: Broker) -> None:
    with (
        Broker.connect(f"redis://127.0.0.1:{broker.listen(0).port}") as connected,
        pytest.raises(libpubsub.ListenError),
    ):
        connected.listen(0)


def test_a_program_ends_cleanly_while_it_serves_its_own_publishing_daemon() -> None:
    script = """
        import libpubsub, os, threading, time
        broker, heard = libpubsub.Broker(), threading.Event()
        broker.subscribe("a", lambda _: heard.set())
        url = f"redis://127.0.0.1:{broker.listen(0).port}"
        remote = libpubsub.Broker.connect(url, close_timeout=0.2, on_error=lambda *_: None)

        def publish():
            while True:
                remote.publish("a", b"")
                time.sleep(0.001)

        threading.Thread(target=publish, daemon=True).start()
        heard.wait()
        os.dup2(1, 2)
    """
    # The daemon may publish again as the client closes, or once the server has, and those losses are told.
    losses = "the broker closed while messages waited for its callbacks", "the last flush before the process's exit"
    assert [line for line in run_script(script).splitlines() if not any(loss in line for loss in losses)] == []


def test_a_server_is_one_client_and_so_is_a_connection_while_it_subscribes(broker: Broker) -> None:
    with Broker.connect(f"redis://127.0.0.1:{broker.listen(0).port}") as other:
        assert broker.totals().clients == 1
        with other.subscribe("a", ignore) as client:
            client.flush(PATIENCE)
            assert broker.totals().clients == 2
        eventually(lambda: broker.totals().clients == 1)


def test_a_member_of_a_bus_listens_in_its_directory_and_needs_a_password_for_tcp(tmp_path: Path) -> None:
    with Broker.connect(f"ipc://{tmp_path}") as member:
        with pytest.raises(libpubsub.ListenError, match="needs a password"):
            member.listen(0)
        with member.listen(), redis.Redis(unix_socket_path=str(tmp_path / "redis.sock")) as peer:
            assert peer.ping()
