import contextlib

import pytest

from redis_server import RedisServer
from servers import Servers


@pytest.fixture(scope="session")
def redis():
    with RedisServer() as server:
        yield server


@pytest.fixture(params=["ipc", "redis"])
def url(request, tmp_path):
    return f"ipc://{tmp_path}/bus" if request.param == "ipc" else request.getfixturevalue("redis").url


@pytest.fixture
def servers(url, tmp_path):
    with contextlib.closing(Servers(url, tmp_path)) as servers:
        yield servers
