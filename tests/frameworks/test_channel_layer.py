"""The channel layer specification. Two layers in one process are two members, as two processes are."""

import asyncio
import gc
import os
import pickle
import re
import types
import uuid

import pytest
import pytest_asyncio
from asgiref.sync import async_to_sync
from channels.exceptions import ChannelFull, MessageTooLarge

import libpubsub
from libpubsub.contrib import _connection, _layer, _queues
from libpubsub.contrib.channels import ChannelLayer
from redis_server import RedisServer
from servers import PATIENCE, eventually
from support import run_script

pytestmark = pytest.mark.asyncio


@pytest.fixture
def prefix():
    return uuid.uuid4().hex


@pytest_asyncio.fixture
async def layers(url, prefix, monkeypatch):
    """Makes layers, and closes them."""
    monkeypatch.setattr(_layer, "PATIENCE", PATIENCE)
    made = []

    def make(**config):
        made.append(ChannelLayer(url, **{"prefix": prefix, **config}))
        return made[-1]

    yield make
    for layer in made:
        await layer.close()


@pytest.fixture
def clock(monkeypatch):
    """The clock by which things expire. It moves only when a test sets it."""
    clock = types.SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(_queues, "time", clock)
    return clock


@pytest.fixture(autouse=True)
def nothing_is_logged(caplog):
    """A test that expects something must clear it."""
    yield
    logged = [record.getMessage() for record in caplog.get_records("call") if record.name == "libpubsub"]
    assert [message for message in logged if not message.startswith("no reader is ready")] == []


async def receive(layer, channel):
    return await asyncio.wait_for(layer.receive(channel), PATIENCE)


async def catch_up(receiver, sender):
    """Return once the receiver has all that the sender sent."""
    marker = await receiver.new_channel()
    await sender.send(marker, {})
    await receive(receiver, marker)


async def waiting(layer, channel, sender=None):
    """Take all that waits in a channel."""
    await catch_up(layer, sender or layer)
    messages = []
    while True:
        task = asyncio.ensure_future(layer.receive(channel))
        for _ in range(5):
            await asyncio.sleep(0)
        if task.cancel():
            await asyncio.wait([task])
            return messages
        messages.append(task.result())


def numbered(numbers):
    return [{"n": number} for number in numbers]


@pytest.mark.parametrize("is_local", [True, False])
async def test_direct_and_group_messages_arrive_in_order_before_the_first_receive(layers, is_local):
    layer = layers()
    sender = layer if is_local else layers()
    channel, other = await layer.new_channel(), await layer.new_channel()
    for member in channel, channel, other:
        await layer.group_add("g", member)
    for number in range(0, 400, 2):
        await sender.group_send("g", {"n": number})
        await sender.send(channel, {"n": number + 1})
    assert [await receive(layer, channel) for _ in range(400)] == numbered(range(400))
    assert await waiting(layer, channel, sender) == []
    assert await waiting(layer, other) == numbered(range(0, 400, 2))


async def test_every_type_of_the_specification_survives_and_each_reader_has_its_own_copy(layers):
    layer, sender = layers(), layers()
    one, two = await layer.new_channel(), await layer.new_channel()
    await layer.group_add("g", one)
    await layer.group_add("g", two)
    plain = {"text": "é\n\ud800\uffff", "list": [-(2**63), 0.1, float("inf"), True, None], "dict": {"": {}}}
    for message in plain, {**plain, "bytes": [b"", bytes(range(256)), {"0" * 32: "AA=="}]}, {"big": bytes(1 << 20)}:
        await sender.group_send("g", message)
        first, second = await receive(layer, one), await receive(layer, two)
        assert first == second == message
        assert first is not second
    await sender.send(one, {"tuple": (1, bytearray(b"2"))})
    assert await receive(layer, one) == {"tuple": [1, b"2"]}


async def test_bad_input_names_its_cause(layers):
    layer = layers()
    with pytest.raises(TypeError, match="message must be a dict"):
        await layer.send("c", [])
    for message in {"a": {1}}, {"a": b"", "b": {1}}:
        with pytest.raises(TypeError, match="cannot hold a set"):
            await layer.group_send("g", message)
    for message in {"a": [{17: 3}]}, {"a": b"", None: 1}:
        with pytest.raises(TypeError, match="key in JSON must be a str"):
            await layer.group_send("g", message)
    with pytest.raises(MessageTooLarge, match="limit"):
        await layer.group_send("g", {"a": "x" * (8 << 20)})
    with pytest.raises(TypeError, match="Group name"):
        await layer.group_add("room*", await layer.new_channel())
    with pytest.raises(TypeError, match="Channel name"):
        await layer.send("a b", {})
    with pytest.raises(ValueError, match="only the process that made"):
        await layers().receive(await layer.new_channel())
    with pytest.raises(TypeError, match="hosts"):
        layers(hosts=[])
    with pytest.raises(ValueError, match="capacity"):
        layers(capacity=0)
    with pytest.raises(libpubsub.AddressError):
        await ChannelLayer("icp://chat").new_channel()
    assert (layer.ChannelFull, layer.MessageTooLarge) == (ChannelFull, MessageTooLarge)
    assert layer.extensions == ["groups", "flush"]


async def test_what_cannot_be_decoded_is_reported_and_skipped(layers, url, prefix, caplog):
    layer = layers()
    await layer.group_add("g", channel := await layer.new_channel())
    bodies = [b"", b"{", b"\xff", b"0" * 32 + b"[]", b'{"a":' * 100_000, pickle.dumps({"n": 0})]
    commands = [b"", b"[]", b'["a","b"]', b"[1,2]", b'["a",null]']
    async with await libpubsub.Broker.aconnect(url) as broker:
        for command in commands:
            broker.publish(f"{prefix}:process:{layer._connection.queues.id}", command)
        for body in [*bodies, b'{"n":1}']:
            broker.publish(f"{prefix}:group:g", body)
    assert await receive(layer, channel) == {"n": 1}
    assert ["cannot be decoded" in message for message in caplog.messages] == [True] * len(bodies + commands)
    caplog.clear()


async def test_a_prefix_keeps_applications_apart_and_is_no_pattern(layers, prefix):
    star, other = layers(prefix=f"{prefix}*"), layers(prefix=f"{prefix}x")
    await star.group_add("g", channel := await star.new_channel())
    await other.group_send("g", {"n": 0})
    await other.flush()
    await (sender := layers(prefix=f"{prefix}*")).group_send("g", {"n": 1})
    assert await waiting(star, channel, sender) == [{"n": 1}]


async def test_sites_on_different_databases_do_not_meet(redis, prefix):
    live, same, staging = (ChannelLayer(redis.url + end, prefix=prefix) for end in ("/1", "?db=1", "/0"))
    await live.group_add("g", channel := await live.new_channel())
    await staging.group_send("g", {"from": "staging"})
    await staging.send(channel, {"from": "staging"})
    await staging.flush()
    await same.group_send("g", {"from": "live"})
    assert await waiting(live, channel, same) == [{"from": "live"}]
    for layer in live, same, staging:
        await layer.close()


async def test_the_database_is_found_in_each_kind_of_url():
    databases = {
        "redis://host:6379": 0,
        " REDISS://user:1@[::1]:6379/02/\n": 2,
        "redis://host/1?db=3": 3,
        "unix:///run/4": 0,
        "unix:///run/redis.sock?db=4": 4,
        "redis+sentinel://a:1,[::1]:2/main/5": 5,
        "redis+sentinel://a:1,b:2/6/main": 6,
        "redis+sentinel://a:1/7": 0,
        "ipc:///run/8": 0,
    }
    assert {url: _connection.database_of(url) for url in databases} == databases
    with pytest.raises(libpubsub.AddressError, match="db is not"):
        ChannelLayer("redis://host?db=live")


async def test_any_process_may_change_a_channels_groups(layers):
    layer, manager, sender = layers(), layers(), layers()
    channel = await layer.new_channel()
    for number in range(20):
        await manager.group_add(f"g{number}", channel)
        await sender.group_send(f"g{number}", {"n": number})
        assert await receive(layer, channel) == {"n": number}
        await manager.group_discard(f"g{number}", channel)
        await sender.group_send(f"g{number}", {"n": "late"})
    assert await waiting(layer, channel, sender) == []
    await layer.group_discard("never", channel)
    of_a_dead_process = re.sub("-[0-9a-f]+-", f"-{'0' * 16}-", channel)
    await manager.group_add("g", of_a_dead_process)
    await manager.send(of_a_dead_process, {})


async def test_a_full_channel_raises_for_its_own_process_and_otherwise_drops(layers, caplog):
    layer, sender = layers(capacity=3, channel_capacity={"big*": 5, re.compile("one"): 1}), layers()
    for name, capacity in ("specific", 3), ("big", 5), ("one", 1):
        await layer.group_add(name, channel := await layer.new_channel(name))
        for number in range(10):
            await sender.group_send(name, {"n": number})
        await sender.send(channel, {})
        await catch_up(layer, sender)
        await layer.group_send(name, {})
        with pytest.raises(ChannelFull):
            await layer.send(channel, {})
        assert await waiting(layer, channel) == numbered(range(capacity))
        assert ["over its capacity" in message for message in caplog.messages] == [True]
        caplog.clear()


async def test_a_channel_is_full_at_32_mib(layers):
    layer = layers()
    channel = await layer.new_channel()
    for _ in range(8):
        await layer.send(channel, {"a": "x" * (4 << 20)})
    with pytest.raises(ChannelFull):
        await layer.send(channel, {})


async def test_names_that_agree_up_to_the_mark_share_a_capacity_and_can_be_read_together(layers):
    layer = layers(capacity=3)
    for number, name in enumerate("abc"):
        await layer.send(f"x!{name}", {"n": number})
    with pytest.raises(ChannelFull):
        await layer.send("x!d", {})
    assert [await receive(layer, name) for name in ("x!b", "x!", "x!")] == numbered([1, 0, 2])


async def test_messages_expire_and_an_abandoned_channel_leaves_its_groups(layers, clock):
    layer = layers(expiry=5, capacity=1)
    abandoned, quiet = await asyncio.create_task(layer.new_channel()), await layer.new_channel()
    await layer.group_add("g", abandoned)
    await layer.group_add("g", quiet)
    await layer.send(abandoned, {"n": 0})
    clock.now = 6
    await layer.group_send("g", {"n": 1})
    assert await receive(layer, quiet) == {"n": 1}
    assert await waiting(layer, abandoned) == []


async def test_a_consumer_that_is_slow_keeps_its_groups_and_what_expires_is_logged(layers, clock, caplog):
    layer = layers(expiry=5)
    await layer.group_add("g", channel := await layer.new_channel())
    for clock.now in 0, 6:
        await layer.group_send("g", {"n": clock.now})
    assert await receive(layer, channel) == {"n": 6}
    assert ["expired before they were read: 1" in message for message in caplog.messages] == [True]
    caplog.clear()


@pytest.mark.parametrize(("ending", "lines"), [("pass", 2), ("async_to_sync(layer.close)()", 2), ("os._exit(0)", 1)])
async def test_a_send_that_nobody_reads_is_not_lost_in_silence(url, prefix, ending, lines):
    program = f"""
import logging, os, sys
from asgiref.sync import async_to_sync
from libpubsub.contrib.channels import ChannelLayer
logging.basicConfig(stream=sys.stdout, format="%(message)s")
layer = ChannelLayer({url!r}, prefix={prefix!r})
for _ in range(3):
    async_to_sync(layer.send)("jobs", {{}})
{ending}
"""
    assert (
        run_script(program).splitlines()
        == [
            "no reader is ready for 'jobs', so its messages wait here and end with this process",
            "messages for 'jobs' that no reader took are lost: 3",
        ][:lines]
    )


@pytest.mark.parametrize(
    ("module", "removal"),
    [
        ("channels", "import channels.layers; del channels.layers.BaseChannelLayer.require_valid_channel_name"),
        ("socketio", "import socketio; socketio.PubSubManager.__init__ = lambda self, channel: None"),
    ],
)
async def test_a_framework_that_lacks_what_an_adapter_needs_is_refused_by_name(module, removal):
    program = f"{removal}\ntry: import libpubsub.contrib.{module}\nexcept ImportError as error: print(error)"
    assert re.search(rf"{module} [\d.]+ is too old", run_script(program))


async def test_a_membership_expires(layers, clock):
    layer = layers(group_expiry=5)
    await layer.group_add("g", channel := await layer.new_channel())
    clock.now = 4
    await layer.group_add("g", channel)
    for clock.now in 8, 10:
        await layer.group_send("g", {"n": clock.now})
    assert await waiting(layer, channel) == [{"n": 8}]


async def test_consumers_that_ended_leave_nothing(layers, clock):
    layer = layers()
    for number in range(50):
        await layer.group_add(f"g{number}", channel := await asyncio.create_task(layer.new_channel()))
        await layer.group_send(f"g{number}", {})
    clock.now = 61
    await layer.send(channel, {})
    assert len(layer._connection.queues._queues) == 1
    assert layer._connection.broker.channels("*:group:*") == []


async def test_cancelling_a_receive_loses_nothing(layers):
    layer, sender = layers(), layers()
    await layer.group_add("g", channel := await layer.new_channel())
    for number in range(100):
        task = asyncio.ensure_future(layer.receive(channel))
        await asyncio.sleep(0)
        await (layer if number % 2 else sender).group_send("g", {"n": number})
        assert (await receive(layer, channel) if task.cancel() else task.result()) == {"n": number}


async def test_a_reader_that_always_has_messages_lets_other_tasks_run(layers):
    layer = layers()
    channel, other = await layer.new_channel(), asyncio.ensure_future(asyncio.sleep(0))
    for _ in range(1000):
        await layer.send(channel, {})
        await layer.receive(channel)
    assert other.done()


async def test_flush_empties_every_process(layers):
    layer, other = layers(), layers()
    await layer.group_add("g", channel := await layer.new_channel())
    await other.send(channel, {})
    await other.send("named", {})
    await other.flush()
    await other.group_send("g", {})
    await other.send("named", {"n": 1})
    assert await waiting(layer, channel, other) == []
    assert await receive(layer, "named") == {"n": 1}


async def test_a_named_channels_message_goes_to_one_reader(layers):
    sender, readers, taken = layers(), [layers(), layers(), layers()], asyncio.Queue()

    async def work(layer):
        while True:
            taken.put_nowait((await layer.receive("jobs"))["n"])

    tasks = [asyncio.ensure_future(work(layer)) for layer in readers * 2]
    for number in range(100):
        await sender.send("jobs", {"n": number})
    assert sorted([await asyncio.wait_for(taken.get(), PATIENCE) for _ in range(100)]) == list(range(100))
    for layer in readers:
        await catch_up(layer, sender)
    assert taken.empty()
    for task in tasks:
        task.cancel()


async def test_a_named_channels_messages_wait_with_their_sender_for_a_reader_with_room(layers):
    sender, reader = layers(capacity=10), layers(capacity=3)
    for number in range(10):
        await sender.send("jobs", {"n": number})
    with pytest.raises(ChannelFull):
        await sender.send("jobs", {})
    assert [await receive(reader, "jobs") for _ in range(10)] == numbered(range(10))


async def test_a_reader_that_has_stopped_is_given_nothing(layers):
    sender, stopped, reader = layers(), layers(), layers()
    await sender.send("jobs", {"n": 0})
    assert await receive(stopped, "jobs") == {"n": 0}
    assert await waiting(stopped, "jobs") == []
    await sender.send("jobs", {"n": 1})
    assert await receive(reader, "jobs") == {"n": 1}


async def test_a_named_channel_that_two_processes_add_is_in_the_group_once(layers):
    one, two, reader = layers(), layers(), layers()
    await one.group_add("g", "jobs")
    await two.group_add("g", "jobs")
    for number in range(2):
        await one.group_send("g", {"n": number})
        assert await receive(reader, "jobs") == {"n": number}
    await reader.group_discard("g", "jobs")
    await two.group_send("g", {})
    await two.send("jobs", {"n": 2})
    assert await receive(reader, "jobs") == {"n": 2}


async def test_each_call_may_have_a_loop_of_its_own(layers):
    layer, sender = layers(), layers()

    def synchronous():
        async_to_sync(layer.group_add)("g", channel := async_to_sync(layer.new_channel)())
        descriptors = len(os.listdir("/dev/fd"))
        for number in range(100):
            async_to_sync(sender.group_send)("g", {"n": number})
            assert async_to_sync(receive)(layer, channel) == {"n": number}
        assert len(os.listdir("/dev/fd")) < descriptors + 30

    await asyncio.to_thread(synchronous)


async def test_a_forked_child_is_a_process_of_its_own(servers, url, prefix):
    servers.run(f"""
import os
from asgiref.sync import async_to_sync
from libpubsub.contrib.channels import ChannelLayer
layer = ChannelLayer({url!r}, prefix={prefix!r})
channel = async_to_sync(layer.new_channel)()
if os.fork() == 0:
    async_to_sync(layer.send)(channel, {{"child": async_to_sync(layer.new_channel)()}})
    async_to_sync(layer.close)()
    os._exit(0)
assert async_to_sync(layer.receive)(channel)["child"].split("-")[1] != channel.split("-")[1]
assert os.wait()[1] == 0
""")


async def test_closing_ends_a_receive(layers):
    layer = layers()
    task = asyncio.ensure_future(layer.receive(await layer.new_channel()))
    await asyncio.sleep(0)
    await layer.close()
    with pytest.raises(libpubsub.ClosedError):
        await task


async def test_a_layer_that_nothing_refers_to_leaves_the_bus(tmp_path):
    with libpubsub.Broker.connect(url := f"ipc://{tmp_path}") as watcher:
        layer = ChannelLayer(url)
        await layer.group_add("g", await layer.new_channel())
        assert watcher.members == 2
        del layer
        eventually(lambda: (gc.collect(), watcher.members)[1] == 1)


async def test_it_works_in_memory():
    layer = ChannelLayer("memory://")
    await layer.group_add("g", channel := await layer.new_channel())
    await layer.group_send("g", {"n": 0})
    await layer.send("jobs", {"n": 1})
    assert [await receive(layer, channel), await receive(layer, "jobs")] == numbered([0, 1])
    await layer.flush()
    await layer.close()


async def test_two_layers_on_one_name_in_memory_hear_each_other_once(prefix):
    layer, other = (ChannelLayer(f"memory://{prefix}") for _ in "ab")
    await other.group_add("g", channel := await layer.new_channel())
    for number, sender in enumerate([layer, other]):
        await sender.group_send("g", {"n": number})
    assert await waiting(layer, channel, other) == numbered([0, 1])
    await layer.close()
    await other.close()


async def test_a_watcher_of_everything_is_not_waited_for(layers, url):
    layer, other = layers(), layers()
    async with await libpubsub.Broker.aconnect(url) as broker:
        await broker.psubscribe("*", lambda _: None).aflush()
        await other.group_add("g", channel := await layer.new_channel())
        await other.group_send("g", {"n": 0})
        await other.group_discard("g", channel)
        assert await receive(layer, channel) == {"n": 0}
        await other.flush()
        await other.send("jobs", {"n": 1})
        assert await receive(layer, "jobs") == {"n": 1}


async def test_groups_outlast_a_restart_of_redis():
    statuses = []
    with RedisServer() as server:
        hooks = {"on_status": lambda status, _: statuses.append(status), "on_error": lambda *_: None}
        layer, sender = (ChannelLayer(server.url, **hooks) for _ in "ab")
        await layer.group_add("g", channel := await layer.new_channel())
        await sender.new_channel()
        server.kill()
        eventually(lambda: statuses.count("disconnected") == 2)
        await sender.send("jobs", {"n": 0})
        server.restart()
        eventually(lambda: statuses[-2:] == ["connected"] * 2)
        await sender.group_send("g", {"n": 1})
        assert [await receive(layer, "jobs"), await receive(layer, channel)] == numbered([0, 1])
        await layer.close()
        await sender.close()
