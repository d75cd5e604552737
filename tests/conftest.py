import logging
import random
from collections import Counter, defaultdict

import hypothesis
import numpy as np
import pytest

import pysoftmax as ps
from pysoftmax._core import lib
from pysoftmax._runtime.settings import KERNEL_ROWS

from helpers import force_path

FIRST_ROW, TWIN = lib.ps_get_isa(), "portable+twin"

hypothesis.settings.register_profile(
    "quick",
    max_examples=40,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.register_profile(
    "exhaustive", hypothesis.settings.get_profile("quick"), max_examples=150
)
hypothesis.settings.register_profile(
    "thorough", hypothesis.settings.get_profile("quick"), max_examples=3000, derandomize=False
)
hypothesis.settings.register_profile(
    "emulated", hypothesis.settings.get_profile("quick"), max_examples=12
)
hypothesis.settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--exhaustive", action="store_true", help="run each case on all kernels")
    parser.addoption("--the-rest", action="store_true", help="run what only --exhaustive would")
    parser.addoption("--twin", action="store_true", help="act as a CPU with AMX, through its twin")
    parser.addoption("--models", action="store_true", help="run tests that download models")
    parser.addoption("--architectures", action="store_true", help="try all of transformers' models")


def pytest_terminal_summary(terminalreporter):
    reports = [r for kind in ("passed", "skipped") for r in terminalreporter.getreports(kind)]
    verdicts = (dict(getattr(r, "user_properties", ())).get("architectures") for r in reports)
    for verdict, count in Counter(filter(None, verdicts)).items():
        terminalreporter.write_line(f"architectures {verdict}: {count}")


def pytest_configure(config):
    if config.getoption("--exhaustive") or config.getoption("--the-rest"):
        hypothesis.settings.load_profile("exhaustive")


def cases_left_out(items):
    """A test's cases take turns on the rows of kernels. Each case runs, and so does each row."""
    tests = defaultdict(lambda: defaultdict(list))
    for item in items:
        if "isa" in item.fixturenames:
            tests[item.function][item.callspec.params["isa"]].append(item)
    left_out = set()
    for rows in tests.values():
        for row, cases in enumerate(rows.values()):
            # Dealt by chance, so that no row always meets the same type or shape.
            cases = random.Random(0).sample(cases, len(cases))
            turns = min(len(rows), len(cases))
            left_out.update(case for i, case in enumerate(cases) if (i - row) % turns)
    return left_out


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config, items):
    rest = cases_left_out(items)
    yield  # to -k, after which the rows that it has left share all cases
    for item in items:
        if item.get_closest_marker("models") and not config.getoption("--models"):
            item.add_marker(pytest.mark.skip(reason="needs --models"))
    if config.getoption("--the-rest"):
        is_random = hypothesis.is_hypothesis_test
        dropped = {item for item in items if item not in rest and not is_random(item.function)}
    else:
        dropped = set() if config.getoption("--exhaustive") else cases_left_out(items)
    config.hook.pytest_deselected(items=list(dropped))
    items[:] = [item for item in items if item not in dropped]


def pytest_generate_tests(metafunc):
    """Tests run once on each set of kernels, also those that a better one hides from users.

    Some rows of the dispatch table differ from another only in their integer kernels, or in having
    AMX or its twin. Only tests marked `integer` or `amx` get those.
    """
    if "isa" in metafunc.fixturenames:
        marks = {mark.name for mark in metafunc.definition.iter_markers()} | {None}
        rows = [row for row in KERNEL_ROWS if extension_of(row) in marks]
        metafunc.parametrize("isa", rows, indirect=True, ids=lambda row: row.replace(TWIN, "twin"))


def extension_of(row):
    return "amx" if row in ("amx", TWIN) else "integer" if "+" in row else None


@pytest.fixture(autouse=True)
def restore_runtime(pytestconfig):
    threads = ps.get_num_threads()
    lib.ps_set_isa(KERNEL_ROWS.index(TWIN) if pytestconfig.getoption("--twin") else FIRST_ROW)
    yield
    ps.set_num_threads(threads)
    force_path(None)


@pytest.fixture
def isa(request):
    """A row with AMX is there to test that, so it takes all the work that it can."""
    lib.ps_set_isa(KERNEL_ROWS.index(request.param))
    force_path("amx" if extension_of(request.param) == "amx" else None)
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
