from collections import Counter

import hypothesis
import numpy as np
import pytest

import pysoftmax as ps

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


@pytest.fixture(autouse=True)
def restore_runtime():
    isa, threads = ps.get_isa(), ps.get_num_threads()
    yield
    ps.set_isa(isa)
    ps.set_num_threads(threads)


@pytest.fixture(params=ps.available_isas())
def isa(request):
    ps.set_isa(request.param)
    return request.param


@pytest.fixture
def rng():
    return np.random.default_rng(0)
