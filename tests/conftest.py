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
hypothesis.settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--models", action="store_true", help="run tests that download models")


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
