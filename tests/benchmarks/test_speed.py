"""The cases of `pysoftmax bench`, on one thread: pytest tests/benchmarks --benchmark-only"""

import pytest

import pysoftmax as ps
from pysoftmax.cli.cases import standard_cases
from pysoftmax.cli.race import OURS

CASES = standard_cases()


@pytest.mark.parametrize("name", CASES)
def test_speed(benchmark, name):
    ps.set_num_threads(1)
    race = CASES[name]()
    call, result = race.entries[OURS]()
    assert race.error(result) < (race.tolerance if " int" in name else 1e-5)
    benchmark.group = name.split()[0]
    benchmark(call)
