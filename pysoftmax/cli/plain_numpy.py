"""The same jobs in careful NumPy. They are the baseline, and in float64 the yardstick for error."""

import numpy as np

from pysoftmax._types import Array


def softmax(x: Array, axis: int = -1) -> Array:
    weights: Array = x - x.max(axis, keepdims=True)
    np.exp(weights, out=weights)
    weights /= weights.sum(axis, keepdims=True)
    return weights


def logsumexp(x: Array, axis: int = -1) -> Array:
    top = x.max(axis, keepdims=True)
    result: Array = top.squeeze(axis) + np.log(np.exp(x - top).sum(axis))
    return result


def log_softmax(x: Array, axis: int = -1) -> Array:
    result: Array = x - x.max(axis, keepdims=True)
    result -= np.log(np.exp(result).sum(axis, keepdims=True))
    return result


def entropy(x: Array) -> Array:
    logs = log_softmax(x)
    result: Array = -np.einsum("...i,...i", np.exp(logs), logs)
    return result


def kl_divergence(x: Array, other: Array) -> Array:
    logs = log_softmax(x)
    result: Array = np.einsum("...i,...i", np.exp(logs), logs - log_softmax(other))
    return result


def attention(
    q: Array, k: Array, v: Array, causal: bool = True, out: "Array | None" = None
) -> Array:
    """For q (H, L, D) and k, v (Hkv, S, D). The queries are the newest tokens."""
    (heads, queries, dim), (kv_heads, keys, _) = q.shape, k.shape
    scores = (q * dim**-0.5).reshape(kv_heads, -1, dim) @ k.swapaxes(1, 2)
    if causal and queries > 1:
        future = np.triu(np.full((queries, queries), -np.inf, scores.dtype), 1)
        scores.reshape(heads, queries, keys)[..., keys - queries :] += future
    scores -= scores.max(-1, keepdims=True)
    np.exp(scores, out=scores)
    sums = scores.sum(-1).reshape(heads, queries, 1)
    output: Array = np.divide((scores @ v).reshape(heads, queries, -1), sums, out=out)
    return output


def _best(values: Array, count: int, least: float) -> Array:
    places = np.flatnonzero(values >= least)
    if surplus := len(places) - count:
        places = np.delete(places, np.flatnonzero(values[places] == least)[-surplus:])
    return places


def candidates(
    logits: Array, temperature: float = 1, top_k: int = 0, top_p: float = 1, min_p: float = 0
) -> tuple["Array | None", Array]:
    """The kept ids, or None for all, and their weights."""
    ids = None
    if 0 < top_k < len(logits):
        ids = _best(logits, top_k, np.partition(logits, -top_k)[-top_k])
    elif min_p:
        ids = np.flatnonzero(logits >= logits.max() + float(temperature * np.log(min_p)))
    kept = logits if ids is None else logits[ids]
    weights = np.exp((kept - kept.max()) / temperature)
    if top_p < 1:
        falling = np.sort(weights)[::-1]
        mass = falling.cumsum(dtype=np.float64)
        last = int(mass.searchsorted(top_p * mass[-1]))
        nucleus = _best(weights, last + 1, falling[last])
        ids, weights = nucleus if ids is None else ids[nucleus], weights[nucleus]
    if min_p and top_k:
        weights *= weights >= min_p
    return ids, weights


def draw(ids: "Array | None", weights: Array, rng: np.random.Generator) -> int:
    mass = weights.cumsum(dtype=np.float64)
    place = mass.searchsorted(rng.random() * mass[-1], "right")
    return int(place if ids is None else ids[place])


def _keep_best(weights: Array, counts: "Array | int", least: Array) -> None:
    """Zero all but each row's best. Of those that tie at the cut, the lowest ids stay."""
    kept = weights >= least
    surplus = np.count_nonzero(kept, axis=-1, keepdims=True) - counts
    if surplus.any():
        tied = weights == least
        kept &= ~tied | (tied[..., ::-1].cumsum(-1)[..., ::-1] > surplus)
    weights *= kept


def batch_weights(
    logits: Array, temperature: float = 1, top_k: int = 0, top_p: float = 1, min_p: float = 0
) -> Array:
    """For many rows at once, with 0 for the tokens that are not kept."""
    weights: Array = np.exp((logits - logits.max(-1, keepdims=True)) / temperature)
    if 0 < top_k < logits.shape[-1]:
        _keep_best(weights, top_k, np.partition(weights, -top_k)[..., -top_k, None])
    if top_p < 1:
        falling = np.sort(weights)[..., ::-1]
        mass = falling.cumsum(-1, np.float64)
        last = (mass < top_p * mass[..., -1:]).sum(-1, keepdims=True)
        _keep_best(weights, last + 1, np.take_along_axis(falling, last, -1))
    if min_p:
        weights *= weights >= min_p
    return weights


def batch_draw(weights: Array, rng: np.random.Generator) -> Array:
    mass = weights.cumsum(-1, np.float64)
    ids: Array = (mass <= rng.random((*mass.shape[:-1], 1)) * mass[..., -1:]).sum(-1)
    return ids
