"""Sampling with a history."""

from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

import numpy as np

from pysoftmax._arrays import FLOAT32, INT64
from pysoftmax._checks import count, failed_row, logits_error, row_error, row_name
from pysoftmax._core import lib
from pysoftmax._native import Core, call
from pysoftmax._random import checked_u
from pysoftmax._rules import id_vector, token_id, token_ids
from pysoftmax._sampling import checked_allowed, checked_logits
from pysoftmax._settings import Settings, checked_arguments, describe, for_c
from pysoftmax._stored import attributes_of, restore
from pysoftmax._streams import new_stream, restored_stream
from pysoftmax._types import Array, ArrayLike, Integer, Real, Seed, Shape

# Of the pickled state. A new version must still load every earlier one.
_STATE_VERSION = 2
_OWN_ATTRIBUTES = ("_arguments", "_core", "_stream")

_step, _NO_NUMBERS = lib.py_sampler_step, lib.PS_NO_NUMBERS


class Sampler(Settings):
    """Draws the tokens of one sequence, and remembers them for the penalties.

    A step first adjusts the logits z, in the order of the parameters from `logit_bias` to
    `no_repeat_ngram_size`. Then it runs the stages, in `order`. Each stage sees the probabilities p
    renormalised over what earlier stages kept, and keeps at least one token.

    Each setting is also an attribute, which may be changed between steps. None is its default.
    A sampler can be pickled or deep-copied at any point, and the copy goes on with the same tokens.

    Parameters
    ----------
    rng : optional
        Anything that `numpy.random.default_rng` takes. Each step takes one number from it.
    order : {"transformers", "vllm", "llama.cpp"} or sequence of str
        That engine's order of stages, or your own, which must name each stage that is on.
    logit_bias : mapping of int to float, optional
        Added to these tokens' logits; -inf bans.
    penalty_window : int, optional
        The penalties see only this many last tokens of the prompt and the generated tokens.
    repetition_penalty : float
        For each distinct token seen: ``z / r`` if z > 0, else ``z * r``.
    frequency_penalty, presence_penalty : float
        For each generated token seen: ``z - count * frequency - presence``.
    dry_multiplier, dry_base : float
    dry_allowed_length : int
    dry_breakers : sequence of int
        A token that once followed the last n tokens, none of them a breaker, loses
        ``multiplier * base ** (n - allowed)`` if n >= allowed. Breakers are not penalised.
    no_repeat_ngram_size : int
        Ban the tokens that would repeat an n-gram of this size.
    temperature, top_k, top_p, min_p
        As for `sample`, but scalars.
    typical_p : float
        Keep the fewest tokens, by rising ``abs(-log p - entropy)``, whose mass reaches this.
    epsilon_cutoff : float
        Keep ``p >= epsilon``.
    eta_cutoff : float
        Keep ``p >= min(eta, sqrt(eta) * exp(-entropy))``.
    top_n_sigma : float
        Keep ``z >= max - n * sigma``, where sigma is the deviation of the finite logits.
    xtc_probability, xtc_threshold : float
        With this probability, drop all tokens with ``p >= threshold`` but the least likely. The
        stage's name in `order` is "xtc".

    Examples
    --------
    >>> sampler = ps.Sampler(temperature=0, repetition_penalty=2)
    >>> [sampler.sample([4.0, 3.0, 2.5]) for _ in range(4)]
    [0, 1, 2, 0]
    """

    def _begin(self, rng: Seed, arguments: dict[str, Any]) -> None:
        self._core = Core(lib.ps_sampler_new(), lib.ps_sampler_free)
        self._configure(arguments)
        self._stream = new_stream(self._core, rng)

    def _configure(self, arguments: dict[str, Any]) -> None:
        call(lib.py_sampler_configure, self._core.address, *for_c(arguments))
        self._arguments = arguments

    def reset(self, prompt: ArrayLike = ()) -> None:
        """Begin a new sequence. The random generator goes on.

        Parameters
        ----------
        prompt : array_like of int, shape (n,) or (1, n)
            Ids outside the vocabulary, such as placeholders for images, are never penalised.

        Examples
        --------
        >>> sampler = ps.Sampler(temperature=0, repetition_penalty=2)
        >>> sampler.reset([0])
        >>> sampler.sample([4.0, 3.0])
        1
        """
        call(lib.py_sampler_reset, self._core.address, id_vector(prompt, "prompt"))

    def sample(
        self, logits: ArrayLike, *, allowed: ArrayLike | None = None, u: Real | None = None
    ) -> int:
        """Draw the next token and add it to the history.

        Parameters
        ----------
        logits : array_like, shape (V,) or (1, V)
        allowed : array_like, optional
            As for `pysoftmax.sample`.
        u : float, optional
            The uniform number to use. The generator is then left alone.

        Examples
        --------
        >>> ps.Sampler().sample([1, 2, 3], u=0.2)
        1
        """
        x = _one_row(logits)
        mask = None if allowed is None else checked_allowed(allowed, x)
        number = None if u is None else checked_u(u)
        try:
            while (token := call(_step, self._core.address, x, mask, number)) == _NO_NUMBERS:
                self._stream.refill()
            if token < 0:
                self._fail(token, x, ())
        except Exception:
            self._stream.after_failure()
            raise
        return token

    def probs(self, logits: ArrayLike, *, allowed: ArrayLike | None = None) -> Array:
        """Return the distribution that `sample` would draw from, and change nothing.

        Parameters
        ----------
        logits, allowed
            As for `sample`.

        Returns
        -------
        ndarray of float32
            Of the shape of `logits`.

        Examples
        --------
        >>> ps.Sampler(logit_bias={0: -np.inf}).probs([1, 1, 1])
        array([0. , 0.5, 0.5], dtype=float32)
        """
        x = _one_row(logits)
        mask, probs = checked_allowed(allowed, x), np.empty(x.shape, FLOAT32)
        if status := call(lib.py_sampler_probs, self._core.address, x, mask, probs):
            self._fail(status, x, ())
        return probs

    def accept(self, token: Integer) -> None:
        """Add a token that was chosen elsewhere, as a generated one.

        Examples
        --------
        >>> sampler = ps.Sampler(temperature=0, presence_penalty=2)
        >>> sampler.accept(0)
        >>> sampler.sample([4.0, 3.0])
        1
        """
        call(lib.py_sampler_accept, self._core.address, token_id(token, "token"))

    def rewind(self, n: Integer) -> None:
        """Forget the last `n` generated tokens. The random generator goes on.

        Examples
        --------
        >>> sampler = ps.Sampler(temperature=0, presence_penalty=2)
        >>> sampler.accept(0)
        >>> sampler.rewind(1)
        >>> sampler.sample([4.0, 3.0])
        0
        """
        if lib.ps_sampler_rewind(self._core.pointer, count(n, "n")):
            generated = len(_history(self._core)[1])
            raise ValueError(f"n must be at most the {generated} tokens generated, not {n}")

    def _fail(self, status: int, logits: Array, row: Shape) -> NoReturn:
        if status != lib.PS_BAD_ID:
            raise logits_error(status, row)
        vocabulary = logits.shape[-1]
        sources = {name: self._arguments[name] or () for name in ("logit_bias", "dry_breakers")}
        sources["the history"] = _history(self._core)[1]
        largest = {name: max(ids, default=-1) for name, ids in sources.items()}
        name = max(largest, key=lambda name: largest[name] >= vocabulary)
        raise row_error(
            f"{name} holds id {largest[name]}, but logits{row_name(row)} has only ids 0 to "
            f"{vocabulary - 1}",
            row,
        )

    def __repr__(self) -> str:
        return f"Sampler({describe(self._arguments)})"

    def __getstate__(self) -> dict[str, Any]:
        snapshot = Core(lib.ps_sampler_copy(self._core.pointer), lib.ps_sampler_free)
        prompt, generated = _history(snapshot)
        return {
            "version": _STATE_VERSION,
            "arguments": dict(self._arguments),
            "prompt": prompt,
            "generated": generated,
            "random": self._stream.save(snapshot),
            "attributes": attributes_of(self, _OWN_ATTRIBUTES),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        restore(self, state, _STATE_VERSION, self._restore)

    def _restore(self, state: dict[str, Any]) -> None:
        self._core = Core(lib.ps_sampler_new(), lib.ps_sampler_free)
        self._configure(checked_arguments(state["arguments"]))
        self._stream = restored_stream(self._core, state["random"])
        Sampler.reset(self, state["prompt"])
        generated = np.array(token_ids(state["generated"], "its history"), INT64)
        call(lib.py_sampler_accept, self._core.address, generated)


def _history(core: Core) -> tuple[list[int], list[int]]:
    """Return the prompt and the generated tokens."""
    counts = lib.ps_sampler_count(core.pointer)
    tokens = np.zeros(counts.length, np.int32)
    call(lib.py_sampler_history, core.address, tokens)
    return tokens[: counts.prompt_length].tolist(), tokens[counts.prompt_length :].tolist()


def _one_row(logits: ArrayLike) -> Array:
    x = checked_logits(logits)
    if x.ndim > 1 and x.shape[:-1] != (1,):
        raise ValueError(
            f"logits has shape {x.shape}; a Sampler takes (V,) or (1, V), so use sample_batch"
        )
    return x


def sample_batch(
    samplers: Sequence[Sampler], logits: ArrayLike, *, allowed: ArrayLike | None = None
) -> Array:
    """Take one step of many samplers, in parallel. If any row fails, no sampler changes.

    Parameters
    ----------
    samplers : sequence of Sampler
        A different one for each row.
    logits : array_like, shape (B, V)
    allowed : array_like, optional
        As for `sample`.

    Returns
    -------
    ndarray of int64, shape (B,)
        What each sampler would have drawn alone.

    Examples
    --------
    >>> samplers = [ps.Sampler(temperature=0), ps.Sampler(logit_bias={1: -np.inf})]
    >>> ps.sample_batch(samplers, [[1, 2], [1, 2]])
    array([1, 0])
    """
    members = list(samplers) if isinstance(samplers, Iterable) else None
    if members is None or not all(isinstance(sampler, Sampler) for sampler in members):
        raise TypeError(f"samplers must be a sequence of Sampler objects, not {samplers!r}")
    if len(set(map(id, members))) < len(members):
        raise ValueError("samplers holds one Sampler twice; each sequence needs its own")
    x = checked_logits(logits)
    if x.shape[:-1] != (len(members),):
        raise ValueError(
            f"logits has shape {x.shape}; {len(members)} samplers need ({len(members)}, V)"
        )
    mask, ids = checked_allowed(allowed, x), np.empty(len(members), INT64)
    addresses = np.array([sampler._core.address for sampler in members], np.intp)
    try:
        while (status := call(lib.py_sampler_steps, addresses, x, mask, ids)) == _NO_NUMBERS:
            for index in np.flatnonzero(ids).tolist():
                members[index]._stream.refill()
        if status:
            row = failed_row(ids, ids.shape)
            members[row[0]]._fail(status, x, row)
    except Exception:
        for sampler in reversed(members):
            sampler._stream.after_failure()
        raise
    return ids
