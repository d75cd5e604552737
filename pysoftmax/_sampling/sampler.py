"""Sampling with a history."""

import math
import os
import weakref
from collections.abc import Mapping
from typing import Any, overload

import numpy as np

from pysoftmax._boundary import all_or_nothing, native
from pysoftmax._boundary.rules import id_vector, token_id, token_ids
from pysoftmax._sampling.random import after_drawing, generator_of, is_shared
from pysoftmax._sampling.settings import (
    STEERING,
    Settings,
    checked_arguments,
    describe,
    for_c,
    named_ids,
)
from pysoftmax._stored import Stored
from pysoftmax._types import Allowed, Array, ArrayLike, Flag, Integer, No, Real, Seed, Yes


class Sampler(Settings, Stored):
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
    penalty_exempt : sequence of int
        Those three penalties leave these ids alone. Ids outside the vocabulary are ignored.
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
        Keep ``z >= max - n * sigma``, where sigma is the deviation of the logits not banned.
    top_h : float
        Of the best 100, keep the best for as long as their sum of ``-p log p`` is at most this
        share of the entropy.
    xtc_probability, xtc_threshold : float
        With this probability, drop all tokens with ``p >= threshold`` but the least likely. The
        stage's name in `order` is "xtc".
    mirostat_tau, mirostat_eta : float
        Mirostat 2, after all stages: aim at a surprise of tau bits, and learn at the rate eta.
    adaptive_target, adaptive_decay : float
        Adaptive-p, after all stages and instead of mirostat: favour tokens so that the running
        average of their probabilities, with this decay, stays near the target. Use it with `min_p`.
    draw : {"cdf", "gumbel"}
        The distribution is the same, but with "gumbel" rounding almost never changes a token.

    Examples
    --------
    >>> sampler = ps.Sampler(temperature=0, repetition_penalty=2)
    >>> [sampler.sample([4.0, 3.0, 2.5]) for _ in range(4)]
    [0, 1, 2, 0]
    """

    _STATE_VERSION, _OWN_ATTRIBUTES = 3, ("_arguments", "_core", "_source")
    _arguments: dict[str, Any]

    def _begin(self, rng: Seed, given: Mapping[str, Any]) -> None:
        self._core = native.sampler_new()
        self._configure(checked_arguments(given))
        self._draw_from(rng)

    def _configure(self, arguments: dict[str, Any]) -> None:
        native.sampler_configure(self=self, **for_c(arguments))
        vars(self)["_arguments"] = arguments

    def __setattr__(self, name: str, value: Any) -> None:
        before = vars(self).get("_arguments")
        try:
            super().__setattr__(name, value)
        except BaseException:  # A signal's handler may raise once C has the new settings.
            if before is not None:
                self._configure(before)
            raise

    def _draw_from(self, rng: Seed, lent: float | None = None) -> None:
        """A seed makes a stream of the sampler's own, whose first state is kept for pickling."""
        generator, shared = generator_of(rng), is_shared(rng)
        native.sampler_use(self=self, generator=generator, shared=shared, lent=lent)
        self._source: Any = generator if shared else generator.bit_generator.state
        if rng is None:
            _unseeded[id(self)] = self
        else:
            _unseeded.pop(id(self), None)

    @property
    def prompt(self) -> tuple[int, ...]:
        """The ids that the last `reset` gave it.

        Examples
        --------
        >>> sampler = ps.Sampler()
        >>> sampler.reset([5, 7])
        >>> sampler.prompt
        (5, 7)
        """
        return tuple(native.sampler_tokens(self=self, generated=False).tolist())

    @property
    def generated(self) -> tuple[int, ...]:
        """The ids that have been drawn or accepted since then, and not rewound.

        Examples
        --------
        >>> sampler = ps.Sampler(temperature=0)
        >>> sampler.sample([1.0, 3.0]), sampler.generated
        (1, (1,))
        """
        return tuple(native.sampler_tokens(self=self, generated=True).tolist())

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
        all_or_nothing(native.sampler_reset, {"self": self, "tokens": id_vector(prompt, "prompt")})

    @overload
    def sample(
        self,
        logits: ArrayLike,
        *,
        allowed: Allowed = None,
        u: Real | None = None,
        return_logprob: No = False,
    ) -> int: ...
    @overload
    def sample(
        self,
        logits: ArrayLike,
        *,
        allowed: Allowed = None,
        u: Real | None = None,
        return_logprob: Yes,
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
        return all_or_nothing(native.sampler_sample, locals())

    @overload
    def verify(
        self,
        logits: ArrayLike,
        draft: ArrayLike,
        *,
        allowed: Allowed = None,
        return_logprob: No = False,
    ) -> list[int]: ...
    @overload
    def verify(
        self, logits: ArrayLike, draft: ArrayLike, *, allowed: Allowed = None, return_logprob: Yes
    ) -> tuple[list[int], list[float]]: ...
    @overload
    def verify(
        self, logits: ArrayLike, draft: ArrayLike, *, allowed: Allowed = None, return_logprob: Flag
    ) -> Any: ...
    def verify(
        self,
        logits: ArrayLike,
        draft: ArrayLike,
        *,
        allowed: Allowed = None,
        return_logprob: Flag = False,
    ) -> Any:
        """Take ordinary steps on row 0, 1, ..., up to the first token that is not the draft's.

        So speculation never changes a seeded text. If a row fails, nothing changes.

        Parameters
        ----------
        logits : array_like, shape (n + 1, V)
        draft : array_like of int, shape (n,)
        allowed : array_like, optional
            As for `pysoftmax.sample`, with a row for each step.
        return_logprob : bool
            Return the tokens and a list of their log-probabilities under `probs`.

        Returns
        -------
        list of int
            From 1 to n + 1 tokens, which have been added to the history.

        Examples
        --------
        >>> ps.Sampler(temperature=0).verify([[0, 1], [1, 0], [0, 1]], [1, 1])
        [1, 0]
        """
        return all_or_nothing(
            native.sampler_verify, locals() | {"draft": id_vector(draft, "draft")}
        )

    def fork(self, rng: Seed = None) -> "Sampler":
        """Return a sampler with the same settings and history, and a new generator.

        Examples
        --------
        >>> sampler = ps.Sampler(temperature=0, presence_penalty=2)
        >>> sampler.sample([4.0, 3.0]), sampler.fork(rng=1).sample([4.0, 3.0])
        (0, 1)
        """
        twin = self._twin(_core=native.sampler_copy(self=self))
        twin._draw_from(rng)
        return twin

    def probs(self, logits: ArrayLike, *, allowed: Allowed = None) -> Array:
        """Return the distribution that `sample` would draw from, and change nothing.

        Parameters
        ----------
        logits, allowed
            As for `sample`.

        Returns
        -------
        ndarray
            Of the shape of `logits`, and of the type that `sampling_probs` gives.

        Examples
        --------
        >>> ps.Sampler(logit_bias={0: -np.inf}).probs([1, 1, 1])
        array([0. , 0.5, 0.5])
        """
        return native.sampler_probs(self=self, logits=logits, allowed=allowed)

    def accept(self, token: Integer) -> None:
        """Add a token that was chosen elsewhere, as a generated one.

        Examples
        --------
        >>> sampler = ps.Sampler(temperature=0, presence_penalty=2)
        >>> sampler.accept(0)
        >>> sampler.sample([4.0, 3.0])
        1
        """
        all_or_nothing(native.sampler_accept, {"self": self, "tokens": token_id(token, "token")})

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
        if not all_or_nothing(native.sampler_rewind, locals()):
            generated = len(self._save()["generated"])
            raise ValueError(f"n must be at most the {generated} tokens generated, not {n}")

    def _id_outside(self, vocabulary: int) -> str:
        """C asks for this part of an error's message."""
        ids = named_ids(self._arguments) | {"the history": self._save()["generated"]}
        largest = {name: max(ids[name], default=-1) for name in ids}
        name = max(largest, key=lambda name: largest[name] >= vocabulary)
        return f"{name} holds id {largest[name]}"

    def __repr__(self) -> str:
        return f"Sampler({describe(self._arguments)})"

    def _save(self) -> dict[str, Any]:
        snapshot = native.sampler_copy(self=self)
        tokens, states, prompt_length, numbers_used, lent = native.sampler_state(self=snapshot)
        if is_shared(self._source):
            random = {"generator": self._source, "lent": None if math.isnan(lent) else lent}
        else:
            now = after_drawing(self._source, numbers_used).bit_generator.state
            random = {"pcg64": now, "seeded": id(self) not in _unseeded}
        return {
            "arguments": dict(self._arguments),
            "prompt": tokens[:prompt_length].tolist(),
            "generated": tokens[prompt_length:].tolist(),
            "states": {
                name: column.tolist()
                for name, column in zip(STEERING, states[prompt_length:].T, strict=True)
                if not np.isnan(column).all()
            },
            "random": random,
        }

    def _load(self, state: dict[str, Any]) -> None:
        Sampler._begin(self, 0, state["arguments"])
        Sampler.reset(self, state["prompt"])
        generated = np.array(token_ids(state["generated"], "its history"), np.int64)
        states = np.full((len(generated), len(STEERING)), np.nan)
        # Before version 3, only mirostat had a state.
        saved = state["states"] if state["version"] >= 3 else {"mirostat_tau": state.get("mus")}
        for name, column in saved.items():
            if column is not None:
                states[:, STEERING.index(name)] = np.array(column, float).reshape(generated.shape)
        all_or_nothing(native.sampler_accept, {"self": self, "tokens": generated, "states": states})
        self._load_source(state["random"])

    def _load_source(self, saved: dict[str, Any]) -> None:
        if "generator" in saved:
            if (lent := saved.get("lent")) is not None and not 0 <= lent < 1:
                raise ValueError(f"its next number is {lent}, which is not from 0 to 1")
            self._draw_from(generator_of(saved["generator"]), lent)
            return
        # State version 1 is past some numbers that it drew ahead, and holds them last first.
        ahead = list(saved.get("ahead", ()))[::-1]
        if after_drawing(saved["pcg64"], -len(ahead)).random(len(ahead)).tolist() != ahead:
            raise ValueError(f"its numbers drawn ahead are not its generator's: {ahead}")
        generator = after_drawing(saved["pcg64"], -len(ahead))
        native.sampler_use(self=self, generator=generator)
        self._source = generator.bit_generator.state
        if not saved["seeded"]:
            _unseeded[id(self)] = self


# Python names the function in its error for an unknown setting, and users know no Settings.
Settings.__init__.__qualname__ = "Sampler"

# By their ids, since a subclass may not be hashable. Each child of a fork seeds them anew.
_unseeded: weakref.WeakValueDictionary[int, Sampler] = weakref.WeakValueDictionary()


def _reseed() -> None:
    for sampler in list(_unseeded.values()):
        sampler._draw_from(None)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reseed)
