"""`@pytest.mark.ranks(2, 3)` runs a test's body on every rank of a world of each size.
A size such as "1+3" has ranks play several nodes.

Worlds are reused from test to test. One that is given `env`, `join=False` (no default group),
`victims` (ranks that will not finish) or `fresh=True` serves a single test.
"""

import functools

import pytest
import torch
from worlds import World, nodes_of

_shared = {}


@functools.cache
def has_gpu():
    return torch.cuda.is_available()


def pytest_configure(config):
    config.addinivalue_line("markers", "ranks(*sizes, env, join, victims, fresh): see conftest.py")


def pytest_generate_tests(metafunc):
    if "device" in metafunc.fixturenames:
        gpu = pytest.param("cuda", marks=pytest.mark.gpu)
        only_gpu = metafunc.definition.get_closest_marker("gpu")
        metafunc.parametrize("device", [gpu] if only_gpu else ["cpu", gpu])
    if marker := metafunc.definition.get_closest_marker("ranks"):
        metafunc.fixturenames.append("world")
        metafunc.parametrize("world", marker.args, ids=lambda size: f"{size}ranks")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not has_gpu():
        pytest.skip("needs a GPU")


def pytest_pyfunc_call(pyfuncitem):
    marker = pyfuncitem.get_closest_marker("ranks")
    if not marker:
        return None
    function, size, options = pyfuncitem.obj, pyfuncitem.callspec.params["world"], marker.kwargs
    names = function.__code__.co_varnames[: function.__code__.co_argcount]
    victims = options.get("victims", ())
    world = _shared.pop(size, None) if not options else None
    world = world or World(size, options.get("env", {}), options.get("join", True))
    problems = world.run(function, {name: pyfuncitem.funcargs[name] for name in names}, victims)
    if problems or options or len(nodes_of(size)) > 8:
        world.close(victims)
    else:
        _shared[size] = world
    if problems:
        pytest.fail("\n".join(problems), pytrace=False)
    return True


def pytest_sessionfinish():
    for world in _shared.values():
        world.close()
