"""pytest finds this by itself once the package is installed."""

from collections.abc import Iterator

import pytest

from .testing import Controller


@pytest.fixture
def shardwright_controller() -> Iterator[Controller]:
    """A new controller, with `.endpoint` and `.client`."""
    with Controller() as controller:
        yield controller
