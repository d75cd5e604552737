import shutil
from pathlib import Path

import pysoftmax as ps

from helpers import run_python


def test_importing_brings_in_nothing_but_numpy_and_cffi():
    result = run_python("""
        import sys, numpy
        before = set(sys.modules)
        import pysoftmax
        print(*{name.split(".")[0] for name in set(sys.modules) - before} - sys.stdlib_module_names)
        """)
    assert set(result.stdout.split()) == {"pysoftmax", "_cffi_backend"}


def test_the_build_keeps_ieee_arithmetic():
    run_python("""
        import numpy as np, pytest, pysoftmax as ps
        assert np.float32(1e-39) * np.float32(1.5) > 0
        assert ps.log_softmax([20, 0])[0] < 0
        with pytest.raises(ValueError, match="NaN"):
            ps.sample([0, np.nan, 1])
        """)


def test_only_the_documented_names_are_public():
    assert {name for name in dir(ps) if name[0] != "_"} - {"capi", "cli", "hf", "torch"} == set(
        ps.__all__
    )


def test_an_unbuilt_checkout_says_what_to_run(tmp_path):
    ignore = shutil.ignore_patterns("_core*")
    shutil.copytree(Path(ps.__file__).parent, tmp_path / "pysoftmax", ignore=ignore)
    code = f"""
        import importlib.machinery as m, sys
        sys.meta_path = [m.BuiltinImporter, m.FrozenImporter, m.PathFinder]  # no editable install
        sys.path.insert(0, {str(tmp_path)!r})
        import pysoftmax
        """
    assert "Run `pip install -e .`" in run_python(code, check=False).stderr


def test_the_plug_in_names_its_extra():
    code = "import sys; sys.modules['torch'] = None; import pysoftmax.hf"
    assert "pysoftmax.hf needs torch" in run_python(code, check=False).stderr
