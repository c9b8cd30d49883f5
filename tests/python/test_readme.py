import select
import subprocess
import sys
import uuid
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples" / "python"


def test_the_readmes_two_processes_talk():
    name = f"ipc://test-{uuid.uuid4().hex}"
    listen, say = ((EXAMPLES / file).read_text().replace("ipc://chat", name) for file in ("listen.py", "say.py"))
    with subprocess.Popen([sys.executable, "-c", listen], stdout=subprocess.PIPE, text=True) as listener:
        try:
            # Nothing is stored for a listener that has not started yet.
            for _ in range(100):
                subprocess.run([sys.executable, "-c", say], check=True)
                if select.select([listener.stdout], [], [], 0.3)[0]:
                    break
            else:
                pytest.fail("the listener heard nothing")
            assert listener.stdout.readline() == "room.1 b'hi'\n"
        finally:
            listener.kill()
    # The next member clears what the killed one left.
    subprocess.run([sys.executable, "-c", say], check=True)
