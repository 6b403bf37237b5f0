import pytest

from support.login import Server


@pytest.fixture
def server():
    with Server() as running:
        yield running
