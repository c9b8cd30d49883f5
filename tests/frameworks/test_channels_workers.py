"""Django Channels under uvicorn and runworker, with real WebSocket clients."""

from contextlib import ExitStack, closing

from asgiref.sync import async_to_sync

from clients import WebSocket
from libpubsub.contrib.channels import ChannelLayer
from servers import counting, on_another_worker


def test_clients_miss_nothing_while_another_worker_is_killed_and_replaced(servers, url):
    address = servers.uvicorn("django_chat:application", "--workers", "2", "--lifespan", "off")
    runworkers = [servers.start("-m", "django_chat", "runworker", "jobs") for _ in range(2)]
    layer = ChannelLayer(url)
    with ExitStack() as stack:

        def client(kind, *known):
            return stack.enter_context(closing(on_another_worker(lambda: WebSocket(f"{address}/{kind}"), known)))

        survivor = client("async")
        victim = client("sync", survivor.worker)
        survivor.send("across")
        assert (survivor.receive(), victim.receive()) == ("across", "across")

        def send(number):
            async_to_sync(layer.group_send)("chat", {"type": "said", "content": number})

        with counting(send) as sent:
            assert victim.receive() == 0
            servers.kill(victim.worker)
            newcomer = client("async", survivor.worker, victim.worker)
        assert [survivor.receive() for _ in sent] == sent
        first = newcomer.receive()
        assert [newcomer.receive() for _ in sent[first + 1 :]] == sent[first + 1 :]
        newcomer.send("back")
        assert (survivor.receive(), newcomer.receive()) == ("back", "back")

        # Each job is done once, by one of two runworkers, and then by the one that is left.
        for numbers in range(20), range(20, 30):
            for number in numbers:
                async_to_sync(layer.send)("jobs", {"type": "job", "number": number})
            assert sorted(survivor.receive() for _ in numbers) == list(numbers)
            if len(runworkers) == 2:
                runworkers[-1].kill()
                runworkers.pop().wait()

        # A script has no time to spare, and leaves as a task queue's worker does.
        servers.run(f"""
import os
from asgiref.sync import async_to_sync
from libpubsub.contrib.channels import ChannelLayer
layer = ChannelLayer({url!r})
async_to_sync(layer.send)("jobs", {{"type": "job", "number": "job"}})
async_to_sync(layer.send)({survivor.greeting["channel"]!r}, {{"type": "said", "content": "direct"}})
async_to_sync(layer.group_send)("chat", {{"type": "said", "content": "group"}})
os._exit(0)
""")
        assert sorted(survivor.receive() for _ in range(3)) == ["direct", "group", "job"]
    async_to_sync(layer.close)()
