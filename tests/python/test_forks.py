"""A connected broker in a forked child."""

import json
import os
import socket
import subprocess
import sys
import textwrap
import urllib.request
from pathlib import Path

import pytest

from libpubsub import Broker
from support import PATIENCE, eventually, run_script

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
    assert run_script(script, url) == "WARNING the subscriptions that this forked child inherited are deaf:\n"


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
