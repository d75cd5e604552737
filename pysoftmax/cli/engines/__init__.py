"""Drives the kernels of inference engines for `pysoftmax bench`, which is their only user.

An attention function takes q (H, L, D) and all of k and v (Hkv, S, D). It is causal, with the
queries as the newest tokens. A call goes through all the layers, each with its own cache.
"""

import sys

# Importing OpenVINO reports to Intel, unless this module can't be imported.
sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
