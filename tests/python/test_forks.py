"""A connected broker in a forked child."""

import json
import os
import queue
import signal
import socket
import subprocess
import sys
import textwrap
import urllib.request
from pathlib import Path

import pytest

from libpubsub import Broker
from support import PATIENCE, eventually, in_thread, run, run_script

pytestmark = pytest.mark.parametrize("url", ["ipc", "redis"], indirect=True)


def test_a_child_that_rejoins_has_its_subscriptions_and_an_empty_mailbox(url: str) -> None:
    script = """
        import libpubsub, os, queue, sys
        broker, heard = libpubsub.Broker.connect(sys.argv[1], after_fork="rejoin", close_timeout=30), queue.Queue()
        broker.subscribe("down", heard.put)
        box = broker.mailbox()
        box.subscribe("up", "old")
        broker.publish_confirmed("old", b"the parent's")
        if (child := os.fork()) == 0:
            assert box.get(0) is None
            broker.flush()
            broker.publish("up", b"ready")
            broker.publish("up", heard.get(timeout=30).data)
            sys.exit()
        print(box.get(30).data, box.get(30).data)
        broker.publish("down", b"echo")
        print(box.get(30).data, os.waitpid(child, 0)[1])
    """
    assert run_script(script, url) == """b"the parent's" b'ready'\nb'echo' 0\n"""


def test_a_child_that_closes_leaves_the_parents_broker_alone(url: str) -> None:
    script = """
        import libpubsub, os, sys
        broker = libpubsub.Broker.connect(sys.argv[1], after_fork="close")
        client = broker.subscribe("a", lambda _: None)
        if (child := os.fork()) == 0:
            sys.exit(not (broker.closed and client.closed))
        print(os.waitpid(child, 0)[1], broker.publish_confirmed("a", b""))
    """
    assert run_script(script, url) == "0 1\n"


def test_only_a_child_that_inherits_subscriptions_is_warned_and_only_once(url: str) -> None:
    script = """
        import libpubsub, logging, os, subprocess, sys
        logging.basicConfig(stream=sys.stdout, format="%(levelname)s %(message).60s")

        def fork(depth):
            if os.fork() == 0:
                depth and fork(depth - 1)
                os._exit(0)
            os.wait()

        broker = libpubsub.Broker.connect(sys.argv[1])
        fork(0)
        broker.subscribe("a", print)
        subprocess.run(["true"], preexec_fn=os.getpid)
        fork(1)
    """
    assert run_script(script, url) == "WARNING a forked child does not inherit its parent's subscriptions: \n"


@pytest.mark.parametrize("fork", ["os.fork", "ctypes.PyDLL(None).fork", "ctypes.CDLL(None).fork"])
@pytest.mark.parametrize("after_fork", ["rejoin", ""])
def test_a_fork_waits_for_a_callback_and_its_child_rejoins(url: str, fork: str, after_fork: str) -> None:
    script = f"""
        import ctypes, libpubsub, os, queue, sys, threading, time
        broker = libpubsub.Broker.connect(sys.argv[1], after_fork=sys.argv[2] or None, on_error=lambda *_: None)
        lock, inside, heard = threading.Lock(), threading.Event(), queue.Queue()

        @broker.on("reload")
        def reload(_):
            with lock:
                inside.set()
                time.sleep(0.1)

        broker.subscribe("news", heard.put).flush()
        other = libpubsub.Broker.connect(sys.argv[1])
        for _ in range(5):
            other.publish("reload", b"")
        inside.wait()
        if (child := {fork}()) == 0:
            if not sys.argv[2]:
                broker.rejoin()
            broker.flush()
            other.publish("news", b"heard")
            print(lock.locked(), heard.get(timeout=20).data, flush=True)
            os._exit(0)
        print(os.waitpid(child, 0)[1])
    """
    assert run_script(script, url, after_fork) == "False b'heard'\n0\n"


@pytest.mark.parametrize("method", ["fork", "forkserver", "spawn"])
def test_all_that_a_pools_workers_publish_arrives(url: str, method: str, tmp_path: Path) -> None:
    script = """
        import libpubsub, multiprocessing, sys
        broker = libpubsub.Broker.connect(sys.argv[1], close_timeout=30)

        def work(_):
            return sum(broker.publish("results", b"") for _ in range(5000))

        if __name__ == "__main__":
            box = broker.mailbox()
            box.subscribe("results")
            box.flush()
            context = multiprocessing.get_context(sys.argv[2])
            pool = context.Pool(2)
            print(pool.map(work, range(2)))
            pool.close()
            pool.join()
            # Unlike a pool's worker, this one ends right after its last publish.
            context.Process(target=work, args=[0]).start()
            print(all(box.get(20) for _ in range(15_000)))
    """
    (program := tmp_path / "program.py").write_text(textwrap.dedent(script))
    assert run(sys.executable, program, url, method) == "[0, 0]\nTrue\n"


def test_a_program_that_a_callback_starts_ends_on_sigterm(url: str, capfd: pytest.CaptureFixture[str]) -> None:
    started = queue.Queue()

    def start() -> None:
        job = subprocess.Popen(["sleep", "60"])
        started.put((job, signal.SIGTERM in signal.pthread_sigmask(signal.SIG_BLOCK, ())))

    with Broker.connect(url) as worker, Broker.connect(url) as boss:
        worker.subscribe("start", lambda _: (start(), in_thread(start).result(PATIENCE))).flush()
        boss.publish("start", b"")
        for _ in range(2):
            job, thread_blocks_it = started.get(timeout=PATIENCE)
            job.terminate()
            assert (job.wait(PATIENCE), thread_blocks_it) == (-signal.SIGTERM, True)
    assert capfd.readouterr().err == ""


APPLICATION = """
    import json, libpubsub, os, threading

    broker = libpubsub.Broker.connect(os.environ["URL"], after_fork="rejoin")
    answers = broker.topic("answers")
    broker.subscribe("roll call", lambda _: answers.publish([os.getpid(), threading.get_native_id()]))

    def application(_, start_response):
        start_response("200 OK", [])
        return [json.dumps(broker.publish_confirmed("from a request", b"")).encode()]
"""


@pytest.mark.slow
@pytest.mark.parametrize("worker", ["sync", "gevent"])
def test_every_worker_of_gunicorn_with_preload_hears(url: str, worker: str, tmp_path: Path) -> None:
    (tmp_path / "service.py").write_text(textwrap.dedent(APPLICATION))
    with socket.create_server(("127.0.0.1", 0)) as listening, Broker.connect(url) as broker:
        options = f"--preload --no-control-socket -w 3 -k {worker} -b fd://{listening.fileno()} --log-level warning"
        gunicorn = subprocess.Popen(
            [sys.executable, "-m", "gunicorn", *options.split(), "service:application"],
            cwd=tmp_path,
            env=os.environ | {"URL": url},
            pass_fds=[listening.fileno()],
            stderr=subprocess.PIPE,
            text=True,
        )
        try:
            answers, threads = broker.topic("answers").mailbox(), {}

            def all_have_answered() -> bool:
                broker.publish("roll call", b"")
                threads.update(iter(lambda: answers.get(0.05), None))
                threads.pop(gunicorn.pid, None)
                return len(threads) == 3 and (worker == "sync" or all(pid == tid for pid, tid in threads.items()))

            eventually(all_have_answered)
            box = broker.mailbox()
            box.subscribe("from a request")
            broker.flush()
            direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            with direct.open(f"http://127.0.0.1:{listening.getsockname()[1]}", timeout=PATIENCE) as response:
                assert (json.load(response), box.get(PATIENCE).data) == (1, b"")
        finally:
            gunicorn.terminate()
            _, complaints = gunicorn.communicate(timeout=PATIENCE)
    assert (gunicorn.returncode, "Traceback" in complaints) == (0, False), complaints


LOCKING_APPLICATION = """
    import libpubsub, os, threading, time

    broker, lock = libpubsub.Broker.connect(os.environ["URL"], after_fork="rejoin"), threading.Lock()
    master = os.getpid()

    @broker.on("roll call")
    def answer(_):
        with lock:
            if os.getpid() == master:
                time.sleep(0.05)
            else:
                broker.topic("answers").publish(os.getpid())

    def application(_, start_response):
        start_response("200 OK", [])
        return []
"""


@pytest.mark.slow
@pytest.mark.parametrize("program", ["gunicorn", "uwsgi", "uwsgi --threads 2", "uwsgi --py-call-osafterfork"])
def test_workers_that_replace_others_hear_while_the_master_is_busy(url: str, program: str, tmp_path: Path) -> None:
    (tmp_path / "service.py").write_text(textwrap.dedent(LOCKING_APPLICATION))
    if program == "gunicorn":
        options = "--preload --no-control-socket -w 2 -b 127.0.0.1:0 service:application"
    else:
        options = f"--master --die-on-term -p 2 --http-socket 127.0.0.1:0 -H {sys.prefix} --module service"
    command = f"{Path(sys.executable).parent}/{program} {options}".split()
    with Broker.connect(url) as broker, (tmp_path / "log").open("w") as log:
        answers, workers = broker.topic("answers").mailbox(), set()
        environment = os.environ | {"URL": url}
        master = subprocess.Popen(command, cwd=tmp_path, env=environment, stderr=log, start_new_session=True)

        def count_workers() -> int:
            # The master takes longer over these than they take to come, so it is always in its callback.
            for _ in range(2):
                broker.publish("roll call", b"")
            workers.update(iter(lambda: answers.get(0.05), None))
            return len(workers)

        try:
            eventually(lambda: count_workers() == 2)
            for worker in workers:
                os.kill(worker, signal.SIGKILL)
            eventually(lambda: count_workers() == 4)
        finally:
            os.killpg(master.pid, signal.SIGKILL)
            master.wait()
            print(complaints := (tmp_path / "log").read_text())
    assert "Traceback" not in complaints
