"""The cases of `pysoftmax bench`, on one thread: pytest tests/benchmarks --benchmark-only"""

import re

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
    is_rough = re.search(r"^(precision|categorical|KVCache (?!float32))", name)
    assert race.error(result) < (race.tolerance if is_rough else 1e-5)
    benchmark.group = name.split()[0]
    benchmark(call)
