import pytest

import peerlane as pl


@pytest.fixture
def rt():
    with pl.Runtime(["host", "host"]) as runtime:
        yield runtime
