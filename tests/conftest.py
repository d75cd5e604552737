import logging
from collections import Counter

import hypothesis
import numpy as np
import pytest

import pysoftmax as ps
from pysoftmax._core import lib
from pysoftmax._runtime.settings import KERNEL_ROWS

FIRST_ROW, TWIN = lib.ps_get_isa(), "portable+twin"

hypothesis.settings.register_profile(
    "quick",
    max_examples=150,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.register_profile(
    "thorough", hypothesis.settings.get_profile("quick"), max_examples=3000, derandomize=False
)
hypothesis.settings.register_profile(
    "emulated", hypothesis.settings.get_profile("quick"), max_examples=12
)
hypothesis.settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--twin", action="store_true", help="act as a CPU with AMX, through its twin")
    parser.addoption("--models", action="store_true", help="run tests that download models")
    parser.addoption("--architectures", action="store_true", help="try all of transformers' models")


def pytest_terminal_summary(terminalreporter):
    reports = [r for kind in ("passed", "skipped") for r in terminalreporter.getreports(kind)]
    verdicts = (dict(getattr(r, "user_properties", ())).get("architectures") for r in reports)
    for verdict, count in Counter(filter(None, verdicts)).items():
        terminalreporter.write_line(f"architectures {verdict}: {count}")


def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.get_closest_marker("models") and not config.getoption("--models"):
            item.add_marker(pytest.mark.skip(reason="needs --models"))


def pytest_generate_tests(metafunc):
    """Tests run on each row of the dispatch table, also those that a better one hides from users.

    The row with AMX's twin differs only in attention, so only the modules marked `amx` get it.
    """
    if "isa" in metafunc.fixturenames:
        attends = metafunc.definition.get_closest_marker("amx")
        rows = [row for row in KERNEL_ROWS if attends or row not in ("amx", TWIN)]
        metafunc.parametrize("isa", rows, indirect=True, ids=lambda row: row.replace(TWIN, "twin"))


@pytest.fixture(autouse=True)
def restore_runtime(pytestconfig):
    threads = ps.get_num_threads()
    lib.ps_set_isa(KERNEL_ROWS.index(TWIN) if pytestconfig.getoption("--twin") else FIRST_ROW)
    yield
    ps.set_num_threads(threads)


@pytest.fixture
def isa(request):
    lib.ps_set_isa(KERNEL_ROWS.index(request.param))
    return ps.get_isa()


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def calls():
    from tiny_models import counted_calls  # which needs torch

    with counted_calls() as counts:
        yield counts


@pytest.fixture
def logged():
    """The plug-in's log lines, also those that it has given before."""
    lines, logger, handler = [], logging.getLogger("transformers.pysoftmax"), logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    logger.warning_once.cache_clear()
    logger.addHandler(handler)
    yield lines
    logger.removeHandler(handler)
