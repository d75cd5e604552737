"""The two methods of transformers' generation that the plug-in wraps.

A call that holds nothing of ours passes through both unchanged.
"""

import functools
import inspect
from types import SimpleNamespace
from typing import Any

import transformers

from pysoftmax.hf._cache import prepare_callers_cache
from pysoftmax.hf._generate import generate
from pysoftmax.hf._loop import Loop
from pysoftmax.hf._processor import SamplerProcessor
from pysoftmax.hf._request import Request


@functools.cache
def install() -> None:
    mixin = transformers.GenerationMixin
    mixin.generate = _rerouting_custom_generate(mixin.generate)
    mixin._get_logits_processor = _meeting_each_loop(mixin._get_logits_processor)


def _rerouting_custom_generate(stock: Any) -> Any:
    """transformers would drop the streamer, tokenizer and assistant on the way to our function."""
    _, *positional_names = inspect.signature(stock).parameters

    @functools.wraps(stock)
    def reroute(self: Any, *args: Any, **kwargs: Any) -> Any:
        custom = kwargs.get("custom_generate")
        if (custom.func if isinstance(custom, functools.partial) else custom) is not generate:
            return stock(self, *args, **kwargs)
        # If the model overrides `generate`, as Whisper does, that part has already run.
        remainder = SimpleNamespace(generate=functools.partial(stock, self))
        named = dict(zip(positional_names, args, strict=False))
        return kwargs.pop("custom_generate")(remainder, **named, **kwargs)

    return reroute


def _meeting_each_loop(stock: Any) -> Any:
    """Every loop starts by building its processors, also inside Whisper's or PEFT's `generate`."""
    signature = inspect.signature(stock)

    @functools.wraps(stock)
    def get_processors(*args: Any, **kwargs: Any) -> Any:
        given = signature.bind(*args, **kwargs).arguments
        model, config = given["self"], given["generation_config"]
        model_kwargs = given.get("model_kwargs") or {}
        processors = given.get("logits_processor") or ()
        prepare_callers_cache(model, model_kwargs)
        if not any(isinstance(p, Request | SamplerProcessor) for p in processors):
            return stock(*args, **kwargs)

        loop = Loop.of(model, config, model_kwargs)
        given["logits_processor"] = transformers.LogitsProcessorList(
            p._within(loop) if isinstance(p, SamplerProcessor) else p
            for p in processors
            if not isinstance(p, Request)
        )
        request = next((p for p in processors if isinstance(p, Request)), None)
        if request is None:
            return stock(**given)
        return request.processors(
            config, loop, lambda rest: stock(**given | {"generation_config": rest})
        )

    return get_processors
