"""`pysoftmax explain`: a softmax and a draw, step by step."""

import math
import re
from collections.abc import Iterator
from itertools import pairwise

import numpy as np

import pysoftmax as ps


def _bare_list(words: list[str]) -> str:
    """Take off what NumPy and PyTorch print around numbers."""
    text = " ".join(words).replace("\N{MINUS SIGN}", "-")
    text = re.sub(r",\s*(dtype|device|grad_fn|requires_grad|shape)=(\(.*?\)|[^,)]*)", "", text)
    maker = r"(?i)(?:\w+\.)*(?:array|tensor|float\d+|int\d+)\s*"
    text = re.sub(maker + r"\(([^()\[\],]*)\)", r"\1", text)  # around one number
    return re.sub(maker + r"(?=\()", "", text)


def _check_is_one_row(text: str) -> None:
    inside = text.strip("[](),; \t\r\n")
    # Within brackets, a new line is only NumPy wrapping a long row.
    parts = re.split(r";" if "[" in text else r"[;\n]", inside)
    has_columns = any(re.search(r"[^\s,][\s,]+[^\s,]", part) for part in parts)
    has_inner_brackets = re.search(r"[\[\]()]", inside)
    other_separators = re.search(r"\d[\s;]+[-+.\d]", inside)
    joined = re.search(r"\d+,\d+" if other_separators else r"\d+,0\d\d\b", inside)
    if joined and not has_inner_brackets:
        raise ValueError(
            f"the comma in {joined[0]!r} may be part of a number; "
            "write one row, and its numbers without commas"
        )
    if has_inner_brackets or (len(parts) > 1 and has_columns):
        raise ValueError("these are several rows, but explain takes one row of logits")


def _numbers(words: list[str]) -> list[float]:
    text, numbers = _bare_list(words), []
    _check_is_one_row(text)
    for word in re.findall(r"[^\s,;\[\]()]+", text):
        try:
            numbers.append(float(word))
        except ValueError:
            raise ValueError(f"{word!r} is not a number") from None
    if any(map(math.isnan, numbers)) or max(numbers, default=-math.inf) == -math.inf:
        raise ValueError("the logits must hold a number above -inf, and no NaN")
    return numbers


def _in_full(number: float) -> str:
    """A number that the user gave, with every digit that tells it from another."""
    return repr(float(number)).removesuffix(".0")


def _cuts(x: list[float], temperature: float, top_k: int, top_p: float) -> Iterator[str]:
    """What each stage that is on leaves, in words."""
    if top_k > 0:
        kept = np.count_nonzero(ps.sampling_probs(x, temperature=temperature, top_k=top_k))
        yield f"Top-k keeps the likeliest {kept} of the {len(x)} tokens."
    if top_p < 1:
        before = ps.sampling_probs(x, temperature=temperature, top_k=top_k)
        left = ps.sampling_probs(x, temperature=temperature, top_k=top_k, top_p=top_p) > 0
        yield (
            f"Top-p keeps the fewest likeliest tokens whose share of what is left reaches "
            f"{_in_full(top_p)}: here {left.sum()}, with {before[left].sum():.4f}."
        )


def run(logits: list[str], temperature: float, top_k: int, top_p: float, u: float | None) -> None:
    x = _numbers(logits)
    u = np.random.default_rng().integers(10_000) / 10_000 if u is None else u
    top, kept = max(x), ps.sampling_probs(x, temperature=temperature, top_k=top_k, top_p=top_p)
    steps, columns = [f"The maximum is {_in_full(top)}."], {"logit": [*map(_in_full, x)]}

    if temperature == 0:
        probs, cuts = kept, []
        steps.append(
            "At a temperature of 0, the first token with that logit has all the probability."
        )
    else:
        probs, cuts = ps.softmax(x, temperature=temperature), [*_cuts(x, temperature, top_k, top_p)]
        shifted = [0.0 if value == top else (value - top) / temperature for value in x]
        columns["shifted"] = [f"{d:g}" for d in shifted]
        columns["exp"] = [f"{math.exp(d):.4f}" for d in shifted]
        steps += [
            f"Shift: d = (logit - maximum) / {_in_full(temperature)}, "
            "so that no exponential overflows.",
            f"The exponentials exp(d) sum to {sum(map(math.exp, shifted)):.4f}.",
            "Each probability is exp(d) / sum.",
        ]
    columns["probability"] = [f"{p:.4f}" for p in probs]
    if cuts:
        probs = ps.softmax(x, temperature=temperature, where=kept > 0)
        columns["kept"] = [f"{p:.4f}" for p in probs]
        steps += [*cuts, "The probabilities that are kept are scaled to sum to 1 again."]
    steps.append("Laid end to end, the probabilities cut [0, 1) into CDF intervals.")
    ends, drawn = ps.cdf(probs), ps.categorical(probs, u=u)

    print(*(f"{number}. {step}" for number, step in enumerate(steps, 1)), "", sep="\n")
    widths = {name: max(11, *map(len, column)) for name, column in columns.items()}
    print("token", *(name.rjust(widths[name]) for name in columns), " CDF interval")
    for i, (start, end) in enumerate(pairwise([0, *ends])):
        cells = (column[i].rjust(widths[name]) for name, column in columns.items())
        print(f"{i:5}", *cells, f" [{start:.4f}, {end:.4f})")
    print(f"\nGreedy: token {x.index(top)}, which has the largest logit.")
    verb = "holds" if u < 1 else "ends at"
    print(f"Drawn:  token {drawn}, whose interval {verb} u = {_in_full(u)}.")
