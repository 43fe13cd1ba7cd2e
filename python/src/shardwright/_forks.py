"""A forked process has its parent's objects and sockets, and none of its threads."""

import os
import sys
from collections.abc import Callable
from typing import TypeVar
from weakref import WeakSet

_T = TypeVar("_T")


def after_fork(mend: Callable[[_T], None]) -> WeakSet[_T]:
    """A set, for each of whose members a forked process calls `mend`."""
    members: WeakSet[_T] = WeakSet()

    def mend_all() -> None:
        for member in list(members):
            mend(member)

    if sys.platform != "win32":
        os.register_at_fork(after_in_child=mend_all)
    return members
