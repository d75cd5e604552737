"""Our stages and penalties against transformers' logits processors."""

import numpy as np
import pytest

import pysoftmax as ps

from helpers import normal, real_logits

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

# In transformers' order.
PROCESSORS = {
    "repetition_penalty": ("RepetitionPenaltyLogitsProcessor", 1.3),
    "no_repeat_ngram_size": ("NoRepeatNGramLogitsProcessor", 2),
    "temperature": ("TemperatureLogitsWarper", 1.4),
    "top_h": ("TopHLogitsWarper", 0.9),
    "top_k": ("TopKLogitsWarper", 200),
    "top_p": ("TopPLogitsWarper", 0.9),
    "min_p": ("MinPLogitsWarper", 0.01),
    "typical_p": ("TypicalLogitsWarper", 0.8),
    "epsilon_cutoff": ("EpsilonLogitsWarper", 0.002),
    "eta_cutoff": ("EtaLogitsWarper", 0.003),
}


@pytest.mark.parametrize("names", [[name] for name in PROCESSORS] + [list(PROCESSORS)], ids=str)
def test_the_same_distribution(isa, rng, names):
    for logits in [real_logits(), *normal(rng, 5, 1000) * 3]:
        history = rng.choice(np.argsort(logits)[-10:], 40)
        scores = torch.asarray(logits, dtype=torch.float64)[None]
        for processor, value in map(PROCESSORS.get, names):
            scores = getattr(transformers, processor)(value)(torch.asarray(history)[None], scores)
        sampler = ps.Sampler(**{name: PROCESSORS[name][1] for name in names})
        sampler.reset(history)
        np.testing.assert_allclose(sampler.probs(logits), scores[0].softmax(0), rtol=1e-5)
