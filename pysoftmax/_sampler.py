"""Sampling with a history."""

from typing import Any, Literal, NoReturn, overload

import numpy as np

from pysoftmax._arrays import FLOAT32, FLOAT64, INT64, as_array
from pysoftmax._checks import count, logits_error, row_error, row_name
from pysoftmax._core import lib
from pysoftmax._logits import checked_allowed, checked_logits
from pysoftmax._native import Core, call
from pysoftmax._random import checked_u
from pysoftmax._rules import id_vector, token_id, token_ids
from pysoftmax._settings import Settings, checked_arguments, describe, for_c, largest_ids
from pysoftmax._stored import attributes_of, restore, twin_of
from pysoftmax._streams import forget_stream, new_stream, restored_stream
from pysoftmax._types import Allowed, Array, ArrayLike, Flag, Integer, Real, Seed, Shape

# Of the pickled state. A new version must still load every earlier one.
_STATE_VERSION = 2
_OWN_ATTRIBUTES = ("_arguments", "_core", "_stream")

_step, _NO_NUMBERS = lib.py_sampler_step, lib.PS_NO_NUMBERS


class Sampler(Settings):
    """Draws the tokens of one sequence, and remembers them for the penalties.

    A step first adjusts the logits z, in the order of the parameters from `logit_bias` to
    `banned_sequences`. Then it runs the stages, in `order`. Each stage sees the probabilities p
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
    dry_window : int, optional
    dry_breakers : sequence of int
        A token that once followed the last n tokens, none of them a breaker, loses
        ``multiplier * base ** (n - allowed)`` if n >= allowed. Breakers are not penalised. The
        window is `penalty_window` unless it is given.
    no_repeat_ngram_size : int
        Ban the tokens that would repeat an n-gram of this size.
    min_tokens : int
    stop_ids : sequence of int
        The stop ids are banned until that many tokens have been generated.
    banned_sequences : sequence of sequences of int
        Each one's last id is banned where the history ends with the rest of it.
    temperature, top_k, top_p, min_p
        As for `sample`, but scalars.
    dynatemp_range, dynatemp_exponent : float
        The temperature moves within this range of itself, by the candidates' relative entropy.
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
    mirostat_tau, mirostat_eta : float
        Mirostat 2, after all stages: aim at a surprise of tau bits, and learn at the rate eta.
    draw : {"cdf", "gumbel"}
        The distribution is the same, but with "gumbel" rounding almost never changes a token.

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

    @overload
    def sample(
        self,
        logits: ArrayLike,
        *,
        allowed: Allowed = None,
        u: Real | None = None,
        return_logprob: Literal[False] = False,
    ) -> int: ...
    @overload
    def sample(
        self,
        logits: ArrayLike,
        *,
        allowed: Allowed = None,
        u: Real | None = None,
        return_logprob: Literal[True],
    ) -> tuple[int, float]: ...
    @overload
    def sample(
        self,
        logits: ArrayLike,
        *,
        allowed: Allowed = None,
        u: Real | None = None,
        return_logprob: Flag,
    ) -> Any: ...
    def sample(
        self,
        logits: ArrayLike,
        *,
        allowed: Allowed = None,
        u: Real | None = None,
        return_logprob: Flag = False,
    ) -> Any:
        """Draw the next token and add it to the history.

        Parameters
        ----------
        logits : array_like, shape (V,) or (1, V)
        allowed : array_like, optional
            As for `pysoftmax.sample`.
        u : float, optional
            The uniform number to use. The generator is then left alone.
        return_logprob : bool
            Return the token and its log-probability under `probs`.

        Examples
        --------
        >>> ps.Sampler().sample([1, 2, 3], u=0.2)
        1
        """
        x = _one_row(logits)
        mask = None if allowed is None else checked_allowed(allowed, x)
        number = None if u is None else checked_u(u)
        logprob = np.empty(()) if return_logprob else None
        token = self._step(x, mask, number, logprob, (0,) * (x.ndim - 1))
        return token if logprob is None else (token, float(logprob))

    def _step(self, x: Array, mask: Any, u: float | None, logprob: Any, row: Shape) -> int:
        try:
            while (token := call(_step, self._core.address, x, mask, u, logprob)) == _NO_NUMBERS:
                self._stream.refill()
            if token < 0:
                self._fail(token, x, row)
        except Exception:
            self._stream.after_failure()
            raise
        return token

    def verify(self, logits: ArrayLike, draft: ArrayLike, *, allowed: Allowed = None) -> list[int]:
        """Take ordinary steps on row 0, 1, ..., up to the first token that is not the draft's.

        So speculation never changes a seeded text. If a row fails, nothing changes.

        Parameters
        ----------
        logits : array_like, shape (n + 1, V)
        draft : array_like of int, shape (n,)
        allowed : array_like, optional
            As for `pysoftmax.sample`, with a row for each step.

        Returns
        -------
        list of int
            From 1 to n + 1 tokens, which have been added to the history.

        Examples
        --------
        >>> ps.Sampler(temperature=0).verify([[0, 1], [1, 0], [0, 1]], [1, 1])
        [1, 0]
        """
        x, drafted = checked_logits(logits), id_vector(draft, "draft").tolist()
        steps = len(drafted) + 1
        if x.shape[:-1] not in ((steps,), (1, steps)):
            raise ValueError(
                f"logits has shape {x.shape}; a draft of {steps - 1} needs ({steps}, V)"
            )
        x = x[0] if x.ndim == 3 else x
        if getattr(allowed, "ndim", 0) == 3 and len(whole := as_array(allowed, "allowed")) == 1:
            allowed = whole[0]
        if (mask := checked_allowed(allowed, x)) is not None:
            mask = np.broadcast_to(mask, (len(x), mask.shape[-1]))
        tokens: list[int] = []
        mark = self._stream.mark()
        try:
            for i, expected in enumerate([*drafted, None]):
                tokens.append(self._step(x[i], None if mask is None else mask[i], None, None, (i,)))
                if tokens[-1] != expected:
                    break
        except Exception:
            self._stream.undo(len(tokens), mark)
            raise
        return tokens

    def _copied_core(self) -> Core:
        return Core(lib.ps_sampler_copy(self._core.pointer), lib.ps_sampler_free)

    def fork(self, rng: Seed = None) -> "Sampler":
        """Return a sampler with the same settings and history, and a new generator.

        Examples
        --------
        >>> sampler = ps.Sampler(temperature=0, presence_penalty=2)
        >>> sampler.sample([4.0, 3.0]), sampler.fork(rng=1).sample([4.0, 3.0])
        (0, 1)
        """
        core = self._copied_core()
        forget_stream(core)
        return twin_of(self, _core=core, _stream=new_stream(core, rng))

    def probs(self, logits: ArrayLike, *, allowed: Allowed = None) -> Array:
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
            self._fail(status, x, (0,) * (x.ndim - 1))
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
        call(lib.py_sampler_accept, self._core.address, token_id(token, "token"), None)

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
        if lib.ps_sampler_rewind(self._core.pointer, count(n, "n"), 0):
            generated = len(_history(self._core)[1])
            raise ValueError(f"n must be at most the {generated} tokens generated, not {n}")

    def _fail(self, status: int, logits: Array, row: Shape) -> NoReturn:
        if status != lib.PS_BAD_ID:
            raise logits_error(status, row)
        vocabulary = logits.shape[-1]
        largest = largest_ids(self._arguments)
        largest["the history"] = max(_history(self._core)[1], default=-1)
        name = max(largest, key=lambda name: largest[name] >= vocabulary)
        raise row_error(
            f"{name} holds id {largest[name]}, but logits{row_name(row)} has only ids 0 to "
            f"{vocabulary - 1}",
            row,
        )

    def __repr__(self) -> str:
        return f"Sampler({describe(self._arguments)})"

    def __getstate__(self) -> dict[str, Any]:
        snapshot = self._copied_core()
        prompt, generated, mus = _history(snapshot)
        return {
            "version": _STATE_VERSION,
            "arguments": dict(self._arguments),
            "prompt": prompt,
            "generated": generated,
            "mus": None if np.isnan(mus).all() else mus.tolist(),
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
        if (mus := state.get("mus")) is not None:
            mus = np.array(mus, FLOAT64).reshape(generated.shape)
        call(lib.py_sampler_accept, self._core.address, generated, mus)


def _history(core: Core) -> tuple[list[int], list[int], Array]:
    """Return the prompt, the generated tokens, and mirostat's mu after each of those."""
    counts = lib.ps_sampler_count(core.pointer)
    tokens, mus, cut = (
        np.zeros(counts.length, np.int32),
        np.zeros(counts.length),
        counts.prompt_length,
    )
    call(lib.py_sampler_history, core.address, tokens, mus)
    return tokens[:cut].tolist(), tokens[cut:].tolist(), mus[cut:]


def _one_row(logits: ArrayLike) -> Array:
    x = checked_logits(logits)
    if x.ndim > 1 and x.shape[:-1] != (1,):
        raise ValueError(
            f"logits has shape {x.shape}; a Sampler takes (V,) or (1, V), so use sample_batch"
        )
    return x
