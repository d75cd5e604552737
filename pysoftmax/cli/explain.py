"""`pysoftmax explain`: a softmax and a draw, step by step."""

import math
import re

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


def run(logits: list[str], temperature: float, u: float | None) -> None:
    x = _numbers(logits)
    u = np.random.default_rng().integers(10_000) / 10_000 if u is None else u
    probs = ps.softmax(x, temperature=temperature)
    ends, drawn = ps.cdf(probs), ps.categorical(probs, u=u)
    starts, top = [0, *ends[:-1]], max(x)
    shifted = [0.0 if value == top else (value - top) / temperature for value in x]
    exponentials = [math.exp(d) for d in shifted]

    print(f"1. The maximum is {top:g}.")
    print(f"2. Shift: d = (logit - maximum) / {temperature:g}, so that no exponential overflows.")
    print(f"3. The exponentials exp(d) sum to {sum(exponentials):.4f}.")
    print("4. Each probability is exp(d) / sum.")
    print("5. Laid end to end, the probabilities cut [0, 1) into CDF intervals.\n")
    print(
        f"{'token':>5} {'logit':>11} {'shifted':>11} {'exp':>8} {'probability':>12}  CDF interval"
    )
    for i, value in enumerate(x):
        print(
            f"{i:5} {value:11g} {shifted[i]:11g} {exponentials[i]:8.4f} {probs[i]:12.4f}"
            f"  [{starts[i]:.4f}, {ends[i]:.4f})"
        )
    print(f"\nGreedy: token {x.index(top)}, which has the largest logit.")
    print(f"Drawn:  token {drawn}, whose interval {'holds' if u < 1 else 'ends at'} u = {u:g}.")
