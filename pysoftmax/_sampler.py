"""Sampling with a history."""

import threading
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from pysoftmax import _settings
from pysoftmax._arrays import ABSENT, FLOAT32, FLOAT64, INT64, Array, ArrayLike, Shape, handle
from pysoftmax._checks import check_memory, count, failed_row, logits_error, row_name
from pysoftmax._core import ffi, lib
from pysoftmax._random import Seed, Stream, checked_u
from pysoftmax._sampling import checked_allowed, checked_logits

# Of the pickled state. A new version must still load every earlier one.
_STATE_VERSION = 1

_c_step = lib.ps_sampler_step


class Sampler:
    """Draws the tokens of one sequence, and remembers them for the penalties.

    A step first adjusts the logits z, in the order of the parameters from `logit_bias` to
    `no_repeat_ngram_size`. Then it runs the stages, in `order`. Each stage sees the probabilities p
    renormalised over what earlier stages kept, and keeps at least one token.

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

    def __init__(
        self,
        *,
        rng: Seed = None,
        order: str | Sequence[str] = "transformers",
        logit_bias: Mapping[int, float] | None = None,
        penalty_window: int | None = None,
        repetition_penalty: float = 1.0,
        frequency_penalty: float = 0.0,
        presence_penalty: float = 0.0,
        dry_multiplier: float = 0.0,
        dry_base: float = 1.75,
        dry_allowed_length: int = 2,
        dry_breakers: Iterable[int] = (),
        no_repeat_ngram_size: int = 0,
        temperature: float = 1.0,
        top_k: int = 0,
        top_p: float = 1.0,
        min_p: float = 0.0,
        typical_p: float = 1.0,
        epsilon_cutoff: float = 0.0,
        eta_cutoff: float = 0.0,
        top_n_sigma: float = 0.0,
        xtc_probability: float = 0.0,
        xtc_threshold: float = 0.1,
    ) -> None:
        given = locals()
        numbers = np.empty(lib.PS_SETTINGS)
        # The checked arguments, as plain Python values.
        self._arguments: dict[str, Any] = {}
        for name, place in _settings.PLACES.items():
            unlimited = name == "penalty_window" and penalty_window is None
            self._arguments[name] = None if unlimited else _settings.scalar(name, given[name])
            numbers[place] = np.inf if unlimited else self._arguments[name]
        stages = _settings.stage_names(order, list(self._changed_arguments()))
        biases = _settings.biases(logit_bias)
        breakers = _settings.token_ids(dry_breakers, "dry_breakers")
        self._arguments.update(
            order=order if isinstance(order, str) else stages,
            logit_bias=biases or None,
            dry_breakers=tuple(breakers.tolist()),
        )

        arrays = (
            numbers,
            _settings.stage_places(stages),
            np.array(list(biases), INT64),
            np.array(list(biases.values()), FLOAT64),
            breakers,
        )
        pointer = lib.ps_sampler_new(*map(handle, arrays))
        check_memory(lib.PS_OK if pointer else lib.PS_NO_MEMORY)
        self._c = ffi.gc(pointer, lib.ps_sampler_free)
        self._stream = Stream(rng)
        self._prompt_length = 0
        self._lock = threading.Lock()  # C runs without the GIL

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
        ids = _settings.id_vector(prompt, "prompt")
        with self._lock:
            check_memory(lib.ps_sampler_reset(self._c, handle(ids)))
            self._prompt_length = len(ids)

    def sample(
        self, logits: ArrayLike, *, allowed: ArrayLike = None, u: float | None = None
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
        with self._lock:
            number = self._stream.take() if u is None else checked_u(u)
            token: int = _c_step(self._c, handle(x), handle(mask), number, ABSENT)
            if token < 0:
                if u is None:
                    self._stream.put_back(number)
                self._fail(token, x, ())
        return token

    def probs(self, logits: ArrayLike, *, allowed: ArrayLike = None) -> Array:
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
        with self._lock:
            if status := _c_step(self._c, handle(x), handle(mask), 0.0, handle(probs)):
                self._fail(status, x, ())
        return probs

    def accept(self, token: int) -> None:
        """Add a token that was chosen elsewhere, as a generated one.

        Examples
        --------
        >>> sampler = ps.Sampler(temperature=0, presence_penalty=2)
        >>> sampler.accept(0)
        >>> sampler.sample([4.0, 3.0])
        1
        """
        token = _settings.token_id(token, "token")
        with self._lock:
            check_memory(lib.ps_sampler_accept(self._c, token))

    def rewind(self, n: int) -> None:
        """Forget the last `n` generated tokens. The random generator goes on.

        Examples
        --------
        >>> sampler = ps.Sampler(temperature=0, presence_penalty=2)
        >>> sampler.accept(0)
        >>> sampler.rewind(1)
        >>> sampler.sample([4.0, 3.0])
        0
        """
        with self._lock:
            generated = lib.ps_sampler_history(self._c, ABSENT) - self._prompt_length
            if count(n, "n") > generated:
                raise ValueError(f"n must be at most the {generated} tokens generated, not {n}")
            lib.ps_sampler_rewind(self._c, count(n, "n"))

    def _history(self) -> list[int]:
        tokens = np.empty(lib.ps_sampler_history(self._c, ABSENT), np.int32)
        lib.ps_sampler_history(self._c, handle(tokens))
        return list(tokens.tolist())

    def _changed_arguments(self) -> dict[str, Any]:
        defaults = Sampler.__init__.__kwdefaults__ or {}
        return {name: value for name, value in self._arguments.items() if value != defaults[name]}

    def _fail(self, status: int, logits: Array, row: Shape) -> NoReturn:
        check_memory(status)
        if status != lib.PS_BAD_ID:
            raise logits_error(status, row)
        vocabulary = logits.shape[-1]
        sources = {name: self._arguments[name] or () for name in ("logit_bias", "dry_breakers")}
        sources["the history"] = self._history()[self._prompt_length :]
        name = next(name for name, ids in sources.items() if max(ids, default=-1) >= vocabulary)
        raise ValueError(
            f"{name} holds id {max(sources[name])}, but logits{row_name(row)} has only ids 0 to "
            f"{vocabulary - 1}"
        )

    def __repr__(self) -> str:
        arguments = (f"{name}={value!r}" for name, value in self._changed_arguments().items())
        return f"Sampler({', '.join(arguments)})"

    def __getstate__(self) -> dict[str, Any]:
        with self._lock:
            history = self._history()
            return {
                "version": _STATE_VERSION,
                "arguments": dict(self._arguments),
                "prompt": history[: self._prompt_length],
                "generated": history[self._prompt_length :],
                "random": self._stream.save(),
            }

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["version"] > _STATE_VERSION:
            raise ValueError(
                f"this Sampler was stored in state version {state['version']}, but this pysoftmax "
                f"reads only up to version {_STATE_VERSION}; upgrade it"
            )
        Sampler.__init__(self, rng=0, **state["arguments"])
        self._stream = Stream.restore(state["random"])
        Sampler.reset(self, state["prompt"])
        for token in state["generated"]:
            Sampler.accept(self, token)


def _one_row(logits: ArrayLike) -> Array:
    x = checked_logits(logits)
    if x.ndim > 1 and x.shape[:-1] != (1,):
        raise ValueError(
            f"logits has shape {x.shape}; a Sampler takes (V,) or (1, V), so use sample_batch"
        )
    return x


def sample_batch(
    samplers: Sequence[Sampler], logits: ArrayLike, *, allowed: ArrayLike = None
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

    locked = []
    try:
        for sampler in sorted(members, key=id):  # one order for everyone, so no deadlock
            sampler._lock.acquire()
            locked.append(sampler._lock)
        u = np.array([sampler._stream.take() for sampler in members], FLOAT64)
        pointers = [sampler._c for sampler in members]
        if status := lib.ps_sampler_step_batch(pointers, *map(handle, (x, mask, u, ids))):
            for sampler, number in zip(members[::-1], u[::-1].tolist(), strict=True):
                sampler._stream.put_back(number)
            row = failed_row(ids, ids.shape)
            members[row[0]]._fail(status, x, row)
    finally:
        for lock in locked:
            lock.release()
    return ids
