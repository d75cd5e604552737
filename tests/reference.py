"""What the library should compute, in float64 NumPy, written for clarity and sharing no code."""

from decimal import Decimal, localcontext
from fractions import Fraction

import numpy as np


def shifted(x, axis=-1, temperature=1.0, where=True):
    """(x - max) / temperature, where +inf entries are the maximum."""
    x = np.where(where, np.asarray(x).astype(np.float64), -np.inf)
    top = x.max(axis, keepdims=True, initial=-np.inf)
    with np.errstate(all="ignore"):
        d = np.where(x == top, np.where(top == -np.inf, -np.inf, 0), (x - top) / temperature)
    return d, top


def log_sum(d, axis):
    others = np.where(d == 0, 0, np.exp(d)).sum(axis, keepdims=True)
    maxima = (d == 0).sum(axis, keepdims=True)
    return np.log1p(others + np.maximum(maxima - 1, 0))


def log_softmax(x, axis=-1, temperature=1.0, where=True):
    d, _ = shifted(x, axis, temperature, where)
    return d - log_sum(d, axis)


def softmax(x, axis=-1, temperature=1.0, where=True):
    weights = np.exp(shifted(x, axis, temperature, where)[0])
    return weights / np.maximum(weights.sum(axis, keepdims=True), 1)


def logsumexp(x, axis=-1, where=True):
    d, top = shifted(x, axis, 1.0, where)
    return (top + log_sum(d, axis)).squeeze(axis)


def weighted_logsumexp(x, b):
    """log |sum of b * exp(x)| and the sign, for one finite row. Equal exponents cancel exactly."""
    factors = {}
    for exponent, factor in zip(map(float, x), map(float, b), strict=True):
        factors[exponent] = factors.get(exponent, 0) + Fraction(factor)
    factors = {Decimal(exponent): factor for exponent, factor in factors.items() if factor}
    if not factors:
        return -np.inf, 0
    with localcontext() as context:
        context.prec, top = 60, max(factors)
        total = sum((e - top).exp() * f.numerator / f.denominator for e, f in factors.items())
        return float(top + abs(total).ln()), 1 if total > 0 else -1


def entropy(x, axis=-1, temperature=1.0):
    log_p = log_softmax(x, axis, temperature)
    return -(np.exp(log_p) * np.where(log_p == -np.inf, 0, log_p)).sum(axis)


def kl_divergence(x, y, axis=-1, where=True):
    log_p, log_q = log_softmax(x, axis, where=where), log_softmax(y, axis, where=where)
    with np.errstate(invalid="ignore"):
        terms = np.where(log_q == -np.inf, np.inf, np.exp(log_p) * (log_p - log_q))
    return np.where((log_p == -np.inf) & ~np.isnan(log_q), 0, terms).sum(axis)


def visible_scores(
    q,
    k,
    scale=None,
    causal=False,
    mask=None,
    q_offset=None,
    kv_lengths=None,
    window=(None, None),
    softcap=None,
    alibi_slopes=None,
):
    """For q (..., H, L, D) and k (..., Hkv, S, D): the scores, and which of them are visible."""
    q, k = q.astype(np.float64), k.astype(np.float64)
    (heads, queries, dim), keys = q.shape[-3:], k.shape[-2]
    scores = q @ np.repeat(k, heads // k.shape[-3], -3).swapaxes(-1, -2)
    scores *= dim**-0.5 if scale is None else scale
    lengths = np.asarray(keys if kv_lengths is None else kv_lengths)[..., None, None, None]
    offset = lengths - queries if q_offset is None else np.asarray(q_offset)[..., None, None, None]
    p, j = offset + np.arange(queries)[:, None], np.arange(keys)

    visible = np.broadcast_to(j < lengths, scores.shape)
    if softcap:
        scores = softcap * np.tanh(scores / softcap)
    if alibi_slopes is not None:
        scores = scores - np.asarray(alibi_slopes, np.float64)[..., None, None] * abs(p - j)
    if mask is not None and mask.dtype == bool:
        visible = visible & mask
    elif mask is not None:
        scores, visible = scores + mask.astype(np.float64), visible & (mask != -np.inf)
    if causal:
        visible = visible & (j <= p)
    if window[0] is not None:
        visible = visible & (j >= p - window[0])
    if window[1] is not None:
        visible = visible & (j <= p + window[1])
    return scores, visible


def attention(q, k, v, sinks=None, **options):
    """The output, the log-sum-exp and the weights."""
    scores, visible = visible_scores(q, k, **options)
    sink = np.full((*scores.shape[:-1], 1), -np.inf)
    if sinks is not None:
        sink[...] = np.asarray(sinks)[:, None, None]
    scores = np.concatenate([np.where(visible, scores, -np.inf), sink], -1)
    weights = softmax(scores)[..., :-1]
    values = np.repeat(v.astype(np.float64), q.shape[-3] // v.shape[-3], -3)
    return weights @ values, logsumexp(scores), weights


ORDERS = {
    "transformers": "temperature top_n_sigma top_h top_k top_p min_p typical_p epsilon_cutoff "
    "eta_cutoff",
    "vllm": "temperature top_n_sigma top_h min_p top_k top_p typical_p epsilon_cutoff eta_cutoff",
    "llama.cpp": "top_n_sigma top_h top_k typical_p top_p min_p epsilon_cutoff eta_cutoff "
    "xtc temperature",
}
ORDERS = {name: list(dict.fromkeys([*stages.split(), "xtc"])) for name, stages in ORDERS.items()}


def fewest(ranking, p, mass):
    return ranking[: np.searchsorted(np.cumsum(p[ranking]), mass) + 1]


def unbanned(z, temperature=1.0):
    """The logits above the first drop that is deeper than 50, and than the range above it."""
    z = np.sort(z[z > -np.inf])[::-1]
    least_drop = 50 * np.where(np.arange(1, len(z)) < 16, max(temperature, 1), 1)
    cliffs = np.flatnonzero(z[:-1] - z[1:] > np.maximum(z[0] - z[:-1], least_drop))
    return z[: cliffs[0] + 1] if len(cliffs) else z


def within_sigmas(z, n, temperature):
    counted = unbanned(z, temperature)
    return np.flatnonzero(z >= max(z.max() - n * counted.std(), counted.min()))


def within_entropy(best, z, share):
    p = softmax(z[best])
    terms = np.cumsum(-p * np.log(p, where=p > 0, out=np.zeros_like(p)))
    return best[terms <= share * terms[-1]]


def adaptive_p(p, aim):
    distance = abs(p - aim) / 0.3
    return softmax(np.where(p > 0, -10 * distance**2 / (1 + distance), -np.inf))


def kept_by(stage, value, z):
    p, best_first, nats = softmax(z), np.argsort(-z, kind="stable"), entropy(z)
    kept = {
        "top_k": lambda: best_first[: value or None],
        "top_p": lambda: fewest(best_first, p, value if value < 1 else 2),
        "top_h": lambda: within_entropy(best_first[:100], z, value) if value else best_first,
        "min_p": lambda: np.flatnonzero(p >= value * p.max()),
        "typical_p": lambda: fewest(
            np.argsort(abs(-log_softmax(z) - nats), kind="stable"), p, value if value < 1 else 2
        ),
        "epsilon_cutoff": lambda: np.flatnonzero(p >= value),
        "eta_cutoff": lambda: np.flatnonzero(p >= min(value, np.sqrt(value) * np.exp(-nats))),
        "xtc": lambda: np.setdiff1d(best_first, best_first[: max((p >= value).sum() - 1, 0)]),
    }[stage]()
    return kept if len(kept) else best_first[:1]


def sampling_probs(logits, order="transformers", xtc_probability=0, xtc_threshold=0.1, **settings):
    def run(settings):
        z = untempered = np.asarray(logits).astype(np.float32).astype(np.float64)
        for stage in ORDERS[order] if isinstance(order, str) else order:
            if stage == "temperature" and settings.get(stage):
                z = z / settings[stage]
            elif stage == "top_n_sigma" and stage in settings:
                left = np.where(z > -np.inf, untempered, -np.inf)
                kept = within_sigmas(left, settings[stage], settings.get("temperature", 1))
                z = np.where(np.isin(np.arange(len(z)), kept), z, -np.inf)
            elif stage in settings:
                rule = ("top_k", 1) if stage == "temperature" else (stage, settings[stage])
                z = np.where(np.isin(np.arange(len(z)), kept_by(*rule, z)), z, -np.inf)
        return softmax(z)

    excluding = run(settings | {"xtc": xtc_threshold}) if xtc_probability else 0
    return xtc_probability * excluding + (1 - xtc_probability) * run(settings)


def adjusted_logits(
    logits,
    prompt,
    generated,
    logit_bias=None,
    penalty_window=None,
    repetition_penalty=1,
    frequency_penalty=0,
    presence_penalty=0,
    penalty_exempt=(),
    dry_multiplier=0,
    dry_base=1.75,
    dry_allowed_length=2,
    dry_breakers=(),
    no_repeat_ngram_size=0,
):
    z = np.array(logits, np.float64)
    history = [*prompt, *generated]
    if penalty_window is not None:
        history = history[max(len(history) - penalty_window, 0) :]
    generated = generated[max(len(generated) - len(history), 0) :]

    for token, bias in (logit_bias or {}).items():
        z[token] += bias
    for token in set(history) - set(penalty_exempt):
        z[token] = z[token] / repetition_penalty if z[token] > 0 else z[token] * repetition_penalty
    for token in set(generated) - set(penalty_exempt):
        z[token] -= generated.count(token) * frequency_penalty + presence_penalty

    def followers(n):
        last = history[len(history) - n :]
        return {history[i] for i in range(n, len(history)) if history[i - n : i] == last}

    longest = {}
    for n in range(len(history) if dry_multiplier else 0):
        if set(history[len(history) - n :]) & set(dry_breakers):
            break
        longest |= dict.fromkeys(followers(n), n)
    for token, n in longest.items():
        if n >= dry_allowed_length and token not in dry_breakers:
            z[token] -= dry_multiplier * dry_base ** (n - dry_allowed_length)
    if no_repeat_ngram_size:
        z[list(followers(no_repeat_ngram_size - 1))] = -np.inf
    return z
