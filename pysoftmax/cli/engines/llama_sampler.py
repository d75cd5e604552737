"""llama.cpp's chain of samplers."""

import ctypes
import weakref

import llama_cpp as llama
import numpy as np

from pysoftmax._types import Array
from pysoftmax.cli.race import Contender


def sampling(
    x: Array, temperature: float = 1, top_k: int = 0, top_p: float = 1, min_p: float = 0
) -> Contender:
    """Return a draw, which first refills the list of tokens, and the probabilities it keeps."""
    chain = llama.llama_sampler_chain_init(llama.llama_sampler_chain_default_params())
    for stage in (
        llama.llama_sampler_init_top_k(top_k),  # first, where it is quickest
        llama.llama_sampler_init_temp(temperature),
        llama.llama_sampler_init_top_p(top_p, 1),
        llama.llama_sampler_init_min_p(min_p, 1),
        llama.llama_sampler_init_dist(0),
    ):
        llama.llama_sampler_chain_add(chain, stage)
    tokens = np.zeros(len(x), [("id", "i4"), ("logit", "f4"), ("p", "f4")])
    tokens["id"], tokens["logit"] = np.arange(len(x)), x
    fresh, start = tokens.tobytes(), tokens.ctypes.data_as(llama.llama_token_data_p)

    def draw() -> int:
        ctypes.memmove(start, fresh, len(fresh))
        candidates = llama.llama_token_data_array(start, len(x), -1, False)
        llama.llama_sampler_apply(chain, ctypes.byref(candidates))
        return int(candidates.size)

    weakref.finalize(draw, llama.llama_sampler_free, chain)
    return Contender(draw, tokens["p"][: draw()].copy())
