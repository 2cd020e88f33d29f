"""`@pytest.mark.engine("vllm")` runs a test's body on two ranks in which that engine has loaded the
plug-in and made its groups. That is slow, so its tests on a device share the ranks."""

import engines
import pytest
from worlds import World

_worlds = {}


def pytest_configure(config):
    config.addinivalue_line("markers", "engine(name): see engines/conftest.py")


def pytest_pyfunc_call(pyfuncitem):
    marker = pyfuncitem.get_closest_marker("engine")
    if not marker:
        return None
    (engine,), arguments = marker.args, pyfuncitem.callspec.params
    key, problems = (engine, arguments["device"]), []
    if key not in _worlds:
        _worlds[key] = World(2, {}, join=False)
        scratch = pyfuncitem.funcargs["engine_scratch"]
        start = {"engine": engine, "scratch": scratch, **arguments}
        problems = _worlds[key].run(engines.start, start, ())
    if problems := problems or _worlds[key].run(pyfuncitem.obj, arguments, ()):
        _worlds.pop(key).close()
        pytest.fail("\n".join(problems), pytrace=False)
    return True


@pytest.fixture(scope="module", autouse=True)
def engine_scratch(tmp_path_factory):
    """A folder for the engine's caches. The ranks end with the module."""
    yield tmp_path_factory.mktemp("engine")
    while _worlds:
        _worlds.popitem()[1].close()
