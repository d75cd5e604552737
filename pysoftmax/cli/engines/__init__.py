"""Drives the kernels of inference engines for `pysoftmax bench`, which is their only user.

An attention function takes q (H, L, D) and all of k and v (Hkv, S, D). It is causal, with the
queries as the newest tokens. It returns a call for each layer's own cache, and the first's output.
"""
