"""Attention on a layer's tensors, with the result laid out as models want it: (B, L, H, Dv)."""

from typing import Any

import numpy as np
import torch

from pysoftmax.torch import _kernel

DEFAULT_PRECISION = _kernel.OWN_PRECISION | {torch.float32: "int16"}


def empty_output(q: Any, k: Any, v: Any, *_: Any) -> Any:
    return q.new_empty(torch.sym_max(q.shape[0], k.shape[0]), q.shape[2], q.shape[1], v.shape[3])


def attend(
    q: Any,
    k: Any,
    v: Any,
    mask: Any,
    sinks: Any,
    scale: float | None,
    softcap: float | None,
    causal: bool,
    q_offset: int | None = None,
    precision: str = "float32",
) -> Any:
    batch, heads, queries, _ = q.shape
    output = q.new_empty(max(batch, k.shape[0]), queries, heads, v.shape[3])
    scores = {"sinks": _kernel.detached(sinks), "scale": scale, "softcap": softcap}
    out = output.transpose(1, 2)
    _kernel.attend(
        q, k, v, mask, **scores, causal=causal, q_offset=q_offset, precision=precision, out=out
    )
    return output


torch.library.custom_op(
    "pysoftmax::attention",
    attend,
    mutates_args=(),
    device_types="cpu",
    schema="(Tensor q, Tensor k, Tensor v, Tensor? mask, Tensor? sinks, float? scale, "
    'float? softcap, bool causal, int? q_offset=None, str precision="float32") -> Tensor',
).register_fake(empty_output)


class Requests:
    """Continuous batching lays its requests end to end, and keeps them apart with its mask."""

    def __init__(self, module: Any, kwargs: Any) -> None:
        window = getattr(module.config, "sliding_window", None)
        kinds = getattr(module.config, "layer_types", None)
        slides = kinds[module.layer_idx] == "sliding_attention" if kinds else window is not None
        self._window = window if slides else None
        self._step = kwargs["cu_seq_lens_q"]
        self._lengths = tuple(tuple(kwargs[f"cu_seq_lens_{x}"].diff().tolist()) for x in "qk")

    def are_all_of(self, mask: Any) -> bool:
        """Whether the lengths say all that the mask does. A layer or a hook may have changed it."""
        if mask is None:
            return False
        # The layers of a step share the mask that is expected, and it ends with the step's tensors.
        known = vars(self._step).setdefault("_pysoftmax_masks", {})
        key = self._lengths, self._window, mask.dtype
        if key not in known:
            if any(lengths != self._lengths for lengths, *_ in known):
                known.clear()
            known[key] = _bits(self._mask(mask.dtype))
        return bool(np.array_equal(_bits(mask), known[key]))

    def _mask(self, dtype: Any) -> Any:
        queries, keys = map(torch.tensor, self._lengths)
        first = (keys.cumsum(0) - keys).repeat_interleave(queries)[:, None]
        own = (keys - queries).cumsum(0).repeat_interleave(queries) + torch.arange(len(first))
        if self._window:
            first = first.maximum(own[:, None] - self._window + 1)
        places = torch.arange(int(keys.sum()))
        shown = ((places >= first) & (places <= own[:, None]))[None, None]
        if dtype == torch.bool:
            return shown
        return torch.zeros((), dtype=dtype).where(shown, torch.finfo(dtype).min)

    def attend(
        self, q: Any, k: Any, v: Any, sinks: Any, scale: Any, softcap: Any, precision: str
    ) -> Any:
        output = empty_output(q, k, v)
        _kernel.attend(
            q[0],
            k[0],
            v[0],
            None,
            q_lengths=self._lengths[0],
            kv_lengths=self._lengths[1],
            causal=True,
            window=(self._window - 1, 0) if self._window else None,
            scale=scale,
            softcap=softcap,
            sinks=_kernel.detached(sinks),
            precision=precision,
            out=output[0].transpose(0, 1),
        )
        return output


def _bits(tensor: Any) -> Any:
    """NumPy compares several times as quickly, but has no bfloat16."""
    return (tensor.view(torch.int16) if tensor.itemsize == 2 else tensor).numpy(force=True)
