"""A program that was written against a release keeps working in every later one."""

import dataclasses
import inspect
import re
from pathlib import Path

import shardwright
import shardwright.aio
import shardwright.testing

FORMATS = Path(__file__).parents[2] / "tests" / "formats"


def parameters(name, function):
    """A line for each way to pass a parameter: by its place, or by its name."""
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        by_name = parameter.kind == parameter.KEYWORD_ONLY
        optional = "" if parameter.default is parameter.empty else " optional"
        if parameter.name != "self":
            yield f"{name} {'*' if by_name else place} {parameter.name}{optional}"


def members(name, value):
    yield name
    if inspect.isfunction(value):
        yield from parameters(name, value)
    elif dataclasses.is_dataclass(value):
        yield from (f"{name}.{field.name}" for field in dataclasses.fields(value))
    elif inspect.isclass(value):
        for member in dir(value):
            is_own = not member.startswith("_") and not hasattr(Exception, member)
            if is_own or (member == "__init__" and inspect.isfunction(value.__init__)):
                yield from members(f"{name}.{member}", getattr(value, member))


def public_api():
    modules = [shardwright, shardwright.aio, shardwright.testing]
    return {
        line
        for module in modules
        for name in module.__all__
        for line in members(f"{module.__name__}.{name}", getattr(module, name))
    }


def by_use(lines):
    """No caller can tell at which place `**options` stands."""
    return {re.sub(r" \d+ options$", " ** options", line) for line in lines}


def test_every_released_name_and_parameter_is_still_there():
    listings = list(FORMATS.glob("*/python-api.txt"))
    assert listings
    for listing in listings:
        released = set(listing.read_text().splitlines())
        assert by_use(released) - by_use(public_api()) == set()
