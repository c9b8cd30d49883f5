"""Members of groups that are coroutines, callbacks on a loop, or greenlets."""

import asyncio
import threading
import time

import pytest

from libpubsub import Broker
from support import PATIENCE, between_processes, eventually, everywhere, in_thread, run_script
from test_greenlets import green  # noqa: F401


@everywhere
@pytest.mark.asyncio
async def test_a_coroutine_that_is_busy_leaves_the_work_to_the_others(connected):
    jobs, gate, stuck, done = connected.topic("jobs"), asyncio.Event(), [], asyncio.Queue()

    async def slowly(job):
        stuck.append(job)
        await gate.wait()

    for handler in slowly, done.put:
        await jobs.subscribe(handler, group="g").aflush(PATIENCE)
    for job in range(50):
        await jobs.apublish(job)
    # One has begun, and one may have been fetched ahead.
    finished = [await asyncio.wait_for(done.get(), PATIENCE) for _ in range(48)]
    gate.set()
    await asyncio.to_thread(eventually, lambda: len(stuck) + done.qsize() == 2)
    assert sorted(stuck + finished + [done.get_nowait() for _ in range(done.qsize())]) == list(range(50))


@pytest.mark.parametrize("is_async", [True, False])
@pytest.mark.asyncio
async def test_members_that_close_one_after_another_lose_nothing(broker, is_async):
    jobs, done = broker.topic("jobs"), []

    async def handle(job):
        done.append(job)

    member = jobs.subscribe(handle if is_async else done.append, group="g", prefetch=4)
    for job in range(200):
        jobs.publish(job)
        for _ in range(job % 3):
            await asyncio.sleep(0)
        if job % 5 == 0:
            old, member = member, jobs.subscribe(handle if is_async else done.append, group="g", prefetch=4)
            old.close()
            assert old.dropped == 0
    await broker.drain(PATIENCE)
    assert sorted(done) == list(range(200))


@pytest.fixture
def shared_url(url, request):
    return f"memory://{id(request)}" if url == "memory://" else url


@everywhere
@pytest.mark.asyncio
async def test_a_broker_that_closes_begins_no_more_jobs_if_others_can(shared_url, errors):
    begun, done, all_busy, gate = [], [], asyncio.Event(), asyncio.Event()

    async def handle(job):
        begun.append(job)
        if len(begun) == 4:
            all_busy.set()
        await gate.wait()
        done.append(job)

    with Broker.connect(shared_url, on_error=errors) as stays, stays.topic("jobs").mailbox(group="g") as box:
        box.flush(PATIENCE)
        async with Broker.connect(shared_url, on_error=errors, close_timeout=PATIENCE) as leaves:
            await leaves.topic("jobs").subscribe(handle, group="g", concurrency=4).aflush(PATIENCE)
            for job in range(100):
                stays.topic("jobs").publish(job)
            await all_busy.wait()
            # It leaves before the loop's next turn.
            asyncio.get_running_loop().call_soon(gate.set)
        assert len(begun) == len(done) == 4
        assert sorted(done + [box.get(PATIENCE) for _ in range(100 - len(done))]) == list(range(100))


@everywhere
def test_a_job_that_has_begun_can_publish_its_result_while_its_broker_closes(shared_url, errors):
    begun = threading.Event()

    def handle(job):
        begun.set()
        time.sleep(0.05)
        leaves.topic("results").publish(job)

    with Broker.connect(shared_url, on_error=errors) as stays:
        box, results = stays.topic("jobs").mailbox(group="g"), stays.topic("results").mailbox()
        stays.flush(PATIENCE)
        with Broker.connect(shared_url, on_error=errors, close_timeout=PATIENCE) as leaves:
            leaves.topic("jobs").subscribe(handle, group="g").flush(PATIENCE)
            for job in range(20):
                stays.topic("jobs").publish(job)
            assert begun.wait(PATIENCE)
        done = []
        eventually(
            lambda: done.extend(job for each in (box, results) if (job := each.get(0)) is not None) or len(done) == 20
        )
        assert sorted(done) == list(range(20))


@everywhere
@pytest.mark.parametrize("is_async", [True, False])
def test_a_broker_that_closes_passes_its_jobs_from_one_group_to_the_next(url, errors, is_async):
    broker, shipped = Broker.connect(url, on_error=errors, close_timeout=PATIENCE), []
    packing, shipping = broker.topic("pack"), broker.topic("ship")

    async def main():
        async with broker:
            await shipping.subscribe(shipped.append, group="shippers").aflush(PATIENCE)
            await packing.subscribe(shipping.apublish, group="packers").aflush(PATIENCE)
            for job in range(50):
                packing.publish(job)

    if is_async:
        asyncio.run(main())
    else:
        with broker:
            shipping.subscribe(shipped.append, group="shippers").flush(PATIENCE)
            packing.subscribe(shipping.publish, group="packers").flush(PATIENCE)
            for job in range(50):
                packing.publish(job)
    assert shipped == list(range(50))


@pytest.mark.asyncio
async def test_a_members_callback_closes_its_broker_without_waiting_for_itself(errors):
    broker, took = Broker(errors, close_timeout=PATIENCE), asyncio.Queue()

    def stop(_):
        start = time.monotonic()
        broker.close()
        took.put_nowait(time.monotonic() - start)

    broker.subscribe("jobs", stop, group="g")
    broker.publish("jobs", "")
    assert await took.get() < PATIENCE / 2


@everywhere
@pytest.mark.asyncio
async def test_a_members_task_drains_without_waiting_for_itself(connected):
    done = asyncio.Queue()

    async def handle(job):
        await connected.drain(PATIENCE)
        done.put_nowait(job)

    await connected.topic("jobs").subscribe(handle, group="g").aflush(PATIENCE)
    for job in range(3):
        connected.topic("jobs").publish(job)
    assert [await asyncio.wait_for(done.get(), PATIENCE) for _ in range(3)] == [0, 1, 2]


def test_a_drain_on_another_loop_does_not_wait_for_a_member_that_has_none(broker):
    broker.subscribe("jobs", asyncio.Queue().put, group="g")
    assert in_thread(lambda: asyncio.run(broker.drain(PATIENCE))).result() is None


@between_processes
def test_a_parent_that_runs_no_loop_leaves_jobs_and_requests_to_its_child(url):
    script = """
        import asyncio, libpubsub, logging, os, sys
        from libpubsub._aio import main_loop
        main_loop.START_TIMEOUT = 0
        logging.getLogger("libpubsub").setLevel(logging.ERROR)
        broker, done = libpubsub.Broker.connect(sys.argv[1], after_fork="rejoin"), asyncio.Queue()
        jobs = broker.topic("jobs")

        async def answer(job):
            return job

        async def main():
            async with broker:
                await broker.aflush(30)
                for job in range(50):
                    jobs.publish(job)
                print([await asyncio.wait_for(done.get(), 30) for _ in range(50)] == list(range(50)))
                await service.aflush(30)
                print(await jobs.agather(1, 30))
                print([await jobs.arequest(job, 30) for job in range(50)] == list(range(50)))

        jobs.subscribe(done.put, group="g").flush(30)
        service = jobs.serve(answer)
        if not os.fork():
            asyncio.run(main())
            sys.exit()
        print(os.wait()[1])
    """
    assert run_script(script, url) == "True\n[1]\nTrue\n0\n"


def test_closing_an_embedded_broker_first_delivers_what_waits_for_a_group(errors):
    done = []
    with Broker(errors, close_timeout=PATIENCE) as broker:
        broker.topic("jobs").subscribe(lambda job: done.append((job, threading.current_thread().name)), group="g")
        for job in range(3000):
            broker.topic("jobs").publish(job)
    assert done == [(job, "pubsub-delivery") for job in range(3000)]


@everywhere
def test_a_greenlet_takes_only_what_it_begins(green, url):  # noqa: F811
    script = """
        with libpubsub.Broker.connect(sys.argv[1]) as broker:
            jobs, begun, opened, taken = broker.topic("jobs"), threading.Event(), threading.Event(), []
            jobs.subscribe(lambda job: (taken.append(job), begun.set(), opened.wait(30)), group="g").flush()
            for job in range(20):
                jobs.publish(job)
            assert begun.wait(20)
            box = jobs.mailbox(group="g")
            # One has begun, and one may have been fetched ahead.
            taken.extend([box.get(20) for _ in range(18)])
            box.close()
            opened.set()
            taken.extend(box)
            while len(taken) < 20:
                time.sleep(0.001)
            print(sorted(taken) == list(range(20)))
    """
    assert green(script, url) == "True\n"


def test_bad_options_are_named(broker):
    for options, kind, text in [
        ({"group": 1}, TypeError, "group must be"),
        ({"group": ""}, ValueError, "group"),
        ({"group": "g", "prefetch": 0}, ValueError, "prefetch must be"),
        ({"echo": 0}, TypeError, "echo must be"),
    ]:
        for make in broker.mailbox, lambda **options: broker.client(print, **options):
            with pytest.raises(kind, match=text):
                make(**options)
