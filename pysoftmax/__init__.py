"""Fast, stable softmax, attention and token sampling for NumPy arrays on CPUs."""

try:
    from pysoftmax._runtime.settings import (
        available_isas,
        get_isa,
        get_num_threads,
        set_isa,
        set_num_threads,
    )
except ModuleNotFoundError as error:
    if error.name != "pysoftmax._core":
        raise
    raise ImportError(
        f"pysoftmax is not compiled in {__path__[0]}. Run `pip install -e .` in the checkout, "
        "or leave the checkout to use an installed copy."
    ) from None

from pysoftmax._attention.arrays import attention, attention_weights, merge_attention
from pysoftmax._attention.cache import KVCache, attend_batch, nbytes
from pysoftmax._runtime.threadpool import announce_to_threadpoolctl as _announce_to_threadpoolctl
from pysoftmax._sampling.batch import sample_batch
from pysoftmax._sampling.logits import greedy, sample, sampling_probs
from pysoftmax._sampling.sampler import Sampler
from pysoftmax._sampling.weights import categorical, cdf, verify_draft
from pysoftmax._softmax import (
    entropy,
    kl_divergence,
    log_softmax,
    logsumexp,
    softmax,
    token_logprobs,
    top_logprobs,
)

__version__ = "0.5.0"

__all__ = [
    "KVCache",
    "Sampler",
    "attend_batch",
    "attention",
    "attention_weights",
    "available_isas",
    "categorical",
    "cdf",
    "entropy",
    "get_isa",
    "get_num_threads",
    "greedy",
    "kl_divergence",
    "log_softmax",
    "logsumexp",
    "merge_attention",
    "nbytes",
    "sample",
    "sample_batch",
    "sampling_probs",
    "set_isa",
    "set_num_threads",
    "softmax",
    "token_logprobs",
    "top_logprobs",
    "verify_draft",
]

# Pickles name a class by its module, and the private modules may move.
KVCache.__module__ = Sampler.__module__ = __name__

_announce_to_threadpoolctl()
