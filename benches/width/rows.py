"""The rows of main.py, through the Python package."""

# A default argument of a row's lambda is its set-up, which runs once.
# ruff: noqa: B008

import asyncio
import inspect
import random
import sys
import threading
from collections.abc import Awaitable, Callable, Iterable
from contextlib import ExitStack
from statistics import median
from time import perf_counter_ns, sleep
from typing import Any

from libpubsub import Broker

CHANNEL = "orders.eu-west.created"
Burst = Callable[[], int | Awaitable[int]]


def names(count: int, end: str = "") -> list[str]:
    return [f"user.{i * i * 7919}.inbox{end}" for i in range(count)]


class Cell(ExitStack):
    def __init__(self, url: str, size: int, count: int) -> None:
        super().__init__()
        self.url, self.size, self.count, self.times = url, size, count, range(count)
        self.data = random.randbytes(size)
        self.value = {"id": 7, "text": self.data[: size // 2].hex()}
        self.near = self.enter_context(Broker.connect(url))
        self.far = self.enter_context(Broker.connect(url))
        self.heard = 0
        self.all_heard = threading.Lock()
        self.all_heard.acquire()

    def hear(self, message: Any) -> None:
        self.heard += len(message.data) == self.size
        if self.heard == self.count:
            self.all_heard.release()

    def hear_value(self, value: Any) -> None:
        self.heard += len(value["text"]) == self.size
        if self.heard == self.count:
            self.all_heard.release()

    def wait_for_all(self) -> int:
        self.all_heard.acquire()
        heard, self.heard = self.heard, 0
        return heard

    def ready(self, receiver: Any) -> Any:
        self.enter_context(receiver).flush()
        return receiver

    def mailbox(self, to_pattern: bool = False) -> Any:
        mailbox = self.far.mailbox()
        mailbox.psubscribe("user.*") if to_pattern else mailbox.subscribe(CHANNEL)
        return self.ready(mailbox)

    def sender(self, channels: list[str], data: Any) -> Callable[[], None]:
        in_turn = [channels[i % len(channels)] for i in self.times]

        def send() -> None:
            publish = self.near.publish
            for channel in in_turn:
                publish(channel, data)

        return send

    def each(self, call: Callable[[], int]) -> Burst:
        return lambda: sum(call() for _ in self.times)

    def each_awaited(self, call: Callable[[], Awaitable[Any]], is_right: Callable[[Any], bool]) -> Burst:
        async def burst() -> int:
            return sum([is_right(await call()) for _ in self.times])

        return burst

    def is_whole(self, data: bytes) -> bool:
        return len(data) == self.size

    def serve(self, servers: int) -> Broker:
        for _ in range(servers):
            self.ready(self.far.serve(CHANNEL, lambda message: message.data))
        return self.near

    def stream(self, broker: Broker, name: str = CHANNEL, entries: int = 0) -> Any:
        stream = broker.stream(name, encode=bytes, decode=bytes)
        self.callback(stream.delete)
        for _ in range(entries):
            stream.publish(self.data)
        return stream

    def with_channels(self) -> Broker:
        client = self.far.client(self.hear)
        client.subscribe(*names(self.count))
        return self.ready(client).broker

    def joined(self) -> list[Any]:
        room = self.near.presence(CHANNEL)
        entries = [self.enter_context(room.join("ann", self.value)) for _ in self.times]
        room.flush()
        return entries


def in_turn(send: Callable[[], object], take: Callable[[], int]) -> Burst:
    return lambda: (send(), take())[1]


def to_callbacks(c: Cell, clients: Iterable[Any], send: Callable[[], object]) -> Burst:
    for client in clients:
        c.ready(client)
    return in_turn(send, c.wait_for_all)


def to_mailbox(c: Cell, send: Callable[[], object], to_pattern: bool = False) -> Burst:
    get, size = c.mailbox(to_pattern).get, c.size
    return in_turn(send, lambda: sum([len(get().data) == size for _ in c.times]))


def topic_sender(c: Cell) -> Callable[[], object]:
    publish = c.near.topic(CHANNEL).publish
    return lambda: [publish(c.value) for _ in c.times]


def receive_topic(c: Cell) -> Burst:
    get = c.ready(c.far.topic(CHANNEL).mailbox()).get
    return in_turn(topic_sender(c), lambda: sum([len(get()["text"]) == c.size for _ in c.times]))


def receive_async(c: Cell) -> Burst:
    mailbox = c.mailbox()

    async def burst() -> int:
        for _ in c.times:
            await c.near.apublish(CHANNEL, c.data)
        return sum([len((await mailbox.aget()).data) == c.size for _ in c.times])

    return burst


def loan(c: Cell) -> Burst:
    def send() -> None:
        for _ in c.times:
            lent = c.near.loan(c.size)
            memoryview(lent)[:] = c.data
            c.near.publish(CHANNEL, lent)

    get = c.mailbox().get
    return in_turn(send, lambda: sum([len(get().view) == c.size for _ in c.times]))


def unheard(c: Cell) -> int:
    receivers = sum([c.near.publish(CHANNEL, c.data) for _ in c.times])
    c.near.flush()
    return c.count - receivers


def acknowledged(c: Cell, send: Callable[[], object]) -> Burst:
    mailbox = c.mailbox()
    return c.each(in_turn(send, lambda: c.is_whole(mailbox.get().data)))


def acknowledged_async(c: Cell, send: Callable[[], Awaitable[object]]) -> Burst:
    mailbox = c.mailbox()
    return c.each_awaited(send, lambda _: c.is_whole(mailbox.get().data))


def request_topic(c: Cell) -> Burst:
    c.ready(c.far.topic(CHANNEL).serve(lambda value: value))
    topic = c.near.topic(CHANNEL)
    return c.each(lambda: c.is_whole(topic.request(c.value)["text"]))


def stream_receive(c: Cell) -> Burst:
    stream, mailbox = c.stream(c.near), c.ready(c.stream(c.far).mailbox())
    return in_turn(c.each(lambda: len(stream.publish(c.data))), c.each(lambda: c.is_whole(mailbox.get()[1])))


def stream_receive_async(c: Cell) -> Burst:
    stream, mailbox = c.stream(c.near), c.ready(c.stream(c.far).mailbox())

    async def burst() -> int:
        for _ in c.times:
            await stream.apublish(c.data)
        return sum([c.is_whole((await mailbox.aget())[1]) for _ in c.times])

    return burst


def streams(c: Cell) -> Burst:
    for name in names(c.count):
        c.stream(c.near, name, 1)
    return lambda: len(c.far.streams("user.*"))


def subscriptions(c: Cell, add: str, remove: str, end: str) -> Burst:
    client, wanted = c.ready(c.far.client(c.hear)), names(c.count, end)

    def change(method: str) -> int:
        *_, left = map(getattr(client, method), wanted)
        c.far.flush()
        return left

    return lambda: change(add) - change(remove)


def clients(c: Cell, new: Callable[[], Any]) -> Burst:
    wanted = names(c.count)

    def burst() -> int:
        made = [new() for _ in wanted]
        done = sum(client.subscribe(name) for client, name in zip(made, wanted, strict=True))
        c.far.flush()
        for client in made:
            client.close()
        c.far.flush()
        return done

    return burst


def presence_join(c: Cell) -> int:
    room = c.near.presence(CHANNEL)
    entries = [room.join("ann", c.value) for _ in c.times]
    present = len(room.list())
    for entry in entries:
        entry.leave()
    return present - len(room.list())


def presence_update(c: Cell) -> Burst:
    entries, room = c.joined(), c.near.presence(CHANNEL)

    def burst() -> int:
        c.value["id"] += 1
        for entry in entries:
            entry.update(c.value)
        return len(room.list())

    return burst


def presence_list(c: Cell) -> Burst:
    c.joined()
    room = c.far.presence(CHANNEL)
    return lambda: len(room.list())


def connect(c: Cell) -> bool:
    with Broker.connect(c.url) as broker:
        return broker.status != "disconnected"


ROWS: dict[str, Callable[[Cell], Burst]] = {
    "callback": lambda c: to_callbacks(c, [c.far.subscribe(CHANNEL, c.hear)], c.sender([CHANNEL], c.data)),
    "callback.pattern": lambda c: to_callbacks(c, [c.far.psubscribe("user.*", c.hear)], c.sender(names(100), c.data)),
    "callback.topic": lambda c: to_callbacks(c, [c.far.topic(CHANNEL).subscribe(c.hear_value)], topic_sender(c)),
    "receive": lambda c: to_mailbox(c, c.sender([CHANNEL], c.data)),
    "receive.pattern": lambda c: to_mailbox(c, c.sender(names(100), c.data), to_pattern=True),
    "receive.topic": receive_topic,
    "receive.async": receive_async,
    "parts": lambda c: to_mailbox(c, c.sender([CHANNEL], [c.data[: c.size // 2], c.data[c.size // 2 :]])),
    "loan": loan,
    "unheard": lambda c: lambda: unheard(c),
    "group": lambda c: to_callbacks(
        c, [c.far.subscribe(CHANNEL, c.hear, group="workers") for _ in range(2)], c.sender([CHANNEL], c.data)
    ),
    "confirmed": lambda c: acknowledged(c, lambda: c.near.publish_confirmed(CHANNEL, c.data)),
    "confirmed.async": lambda c: acknowledged_async(c, lambda: c.near.apublish_confirmed(CHANNEL, c.data)),
    "flush": lambda c: acknowledged(c, lambda: (c.near.publish(CHANNEL, c.data), c.near.flush())),
    "flush.async": lambda c: acknowledged_async(c, lambda: (c.near.publish(CHANNEL, c.data), c.near.aflush())[1]),
    "request": lambda c: c.each(lambda near=c.serve(1): c.is_whole(near.request(CHANNEL, c.data))),
    "request.async": lambda c: c.each_awaited(lambda near=c.serve(1): near.arequest(CHANNEL, c.data), c.is_whole),
    "request.topic": request_topic,
    "gather": lambda c: c.each(lambda near=c.serve(2): len(near.gather(CHANNEL, c.data)) == 2),
    "gather.async": lambda c: c.each_awaited(
        lambda near=c.serve(2): near.agather(CHANNEL, c.data), lambda replies: len(replies) == 2
    ),
    "stream.publish": lambda c: c.each(lambda stream=c.stream(c.near): bool(stream.publish(c.data))),
    "stream.publish.async": lambda c: c.each_awaited(lambda stream=c.stream(c.near): stream.apublish(c.data), bool),
    "stream.receive": stream_receive,
    "stream.receive.async": stream_receive_async,
    "stream.read": lambda c: lambda stream=c.stream(c.near, entries=c.count): len(stream.read()),
    "stream.last": lambda c: c.each(lambda stream=c.stream(c.near, entries=c.count): c.is_whole(stream.last()[1])),
    "streams": streams,
    "subscribe": lambda c: subscriptions(c, "subscribe", "unsubscribe", ""),
    "psubscribe": lambda c: subscriptions(c, "psubscribe", "punsubscribe", ".*"),
    "path_subscribe": lambda c: subscriptions(c, "path_subscribe", "path_unsubscribe", "/**"),
    "client": lambda c: clients(c, lambda: c.far.client(c.hear)),
    "mailbox": lambda c: clients(c, c.far.mailbox),
    "numsub": lambda c: lambda far=c.with_channels(), wanted=names(c.count): sum(map(far.numsub, wanted)),
    "channels": lambda c: lambda far=c.with_channels(): len(far.channels("user.*")),
    "totals": lambda c: c.each(lambda far=c.with_channels(): far.totals().channels == c.count),
    "presence.join": lambda c: lambda: presence_join(c),
    "presence.update": presence_update,
    "presence.list": presence_list,
    "connect": lambda c: c.each(lambda: connect(c)),
    "peers": lambda c: c.each(lambda: not any(peer.stalled for peer in c.near.peers())),
}


async def measure(burst: Burst, count: int, pause_us: int) -> float:
    """The median of the bursts of 12 ms, after one to warm up."""
    costs, end, is_async = [], perf_counter_ns() + 12e6, inspect.iscoroutinefunction(burst)
    while len(costs) < 2 or perf_counter_ns() < end:
        if pause_us:
            sleep(pause_us / 1e6)  # noqa: ASYNC251 (the loop has nothing else to do)
        start = perf_counter_ns()
        done = await burst() if is_async else burst()
        costs.append((perf_counter_ns() - start) / count)
        if done != count:
            sys.exit("the work was not done")
    return median(costs[1:])


for line in sys.stdin:
    row, url, *numbers = line.split()
    size, count, pause_us = map(int, numbers)
    answer: float | str = "-"
    if row in ROWS:
        # The set-up is outside the loop, so callbacks and servers run on the library's threads.
        with Cell(url, size, count) as cell:
            answer = asyncio.run(measure(ROWS[row](cell), count, pause_us))
    print(answer, flush=True)
