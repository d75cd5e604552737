"""Tiny random models of the architectures in transformers' registry, and inputs for them."""

import copy
import inspect
import re

import torch
import transformers
from transformers.models.auto import modeling_auto

WIDTH, HEADS, LENGTH, MOST_PARAMETERS = 32, 4, 12, 40_000_000
# For a config's field, the first pattern that matches gives the most that it may be.
SIZES = {
    r"(.*_)?(num_key_value_heads|num_kv_heads)": 2,
    r"(.*_)?(num_attention_heads|attention_heads|num_heads|n_heads?)": HEADS,
    r"(.*_)?(head_dim|d_kv|d_head|kv_channels|rotary_dim)": WIDTH // HEADS,
    r"(.*_)?(hidden_size|d_model|n_embd|embed_dim|emb_dim|hidden_dim|embedding_size)|dim": WIDTH,
    r".*(intermediate_size|ffn_dim|d_ff|d_inner|n_inner|mlp_dim|ff_dim|lora_rank|dff).*": WIDTH,
    r"(.*_)?(n_routed_experts|num_local_experts|num_experts)": 4,
    r"num_experts_per_tok(en)?|moe_topk|top_k_experts": 2,
    r"n_group|topk_group|first_k_dense_replace": 1,
    r"sliding_window(_size)?|attention_chunk_size": 5,
    r"(.*_)?(num_hidden_layers|num_layers|n_layers?|(en|de)coder_layers)|depth": 2,
    r"(.*_)?vocab_size.*": 300,
    r"image_size|max_source_positions": 64,
}
# Tried in turn: which of those to leave alone, since some configs tie sizes to each other.
SPARED = [
    "",
    "layer|depth",
    "image_size",
    "head_dim|num_key_value_heads",
    "head_dim|num_key_value_heads|layer|depth|vocab",
    "head|hidden_size|d_model|dim$|vocab|embedding",
    ".",
]
GENERATING = [
    "FOR_SEQ_TO_SEQ_CAUSAL_LM_",
    "FOR_SPEECH_SEQ_2_SEQ_",
    "FOR_CAUSAL_LM_",
    "FOR_IMAGE_TEXT_TO_TEXT_",
]


def registry(kinds=("", "FOR_SEQ_TO_SEQ_CAUSAL_LM_", "FOR_CAUSAL_LM_")):
    """Each model type's class, of the first of these kinds that it has."""
    names = {}
    for kind in kinds:
        for model_type, name in getattr(modeling_auto, f"MODEL_{kind}MAPPING_NAMES").items():
            names.setdefault(model_type, name if isinstance(name, str) else name[0])
    return names


def shrunk(config, spared):
    fields, changes = config.to_dict(), {}
    for name, value in fields.items():
        if isinstance(part := vars(config).get(name), transformers.PreTrainedConfig):
            changes[name] = shrunk(part, spared)
        elif type(value) is int and not (spared and re.search(spared, name)):
            most = next((n for pattern, n in SIZES.items() if re.fullmatch(pattern, name)), value)
            if most < value:
                changes[name] = most
    for name, value in fields.items():
        if "vocab_size" in changes and re.search("token_(id|index)$|_idx$|pad_index", name):
            changes[name] = 299 - value % 50 if type(value) is int and value >= 300 else value
        if name == "layer_types" and value and "num_hidden_layers" in changes:
            changes[name] = ([*dict.fromkeys(value)] * 2)[:2]
        elif isinstance(value, list) and len(value) == fields.get("num_hidden_layers"):
            changes[name] = value[: changes.get("num_hidden_layers")]
    if "num_key_value_heads" in changes and "kv_lora_rank" in fields:
        changes["num_key_value_heads"] = HEADS
    return type(config)(**changes)


def build(kind, config, attention):
    torch.manual_seed(0)
    model = kind._from_config(copy.deepcopy(config), attn_implementation=attention).eval()
    # With the usual tiny weights, attention is nearly uniform and barely moves the output.
    for name, weight in model.named_parameters():
        if weight.ndim > 1 and weight.is_floating_point() and weight[0].numel():
            weight.normal_(
                0, 0.5 if "embed" in name else weight.shape[-1] ** -0.5 / (weight.ndim - 1)
            )
    return model


def _first(config, *names):
    parts = [getattr(config, name, None) for name in config.sub_configs]
    found = (getattr(part, name, None) for part in [config, *parts] for name in names)
    return next((value for value in found if value), None)


def _image(config):
    size = _first(config, "image_size") or 64
    size = [size, size] if isinstance(size, int) else list(size)
    if min(size) > 512:
        raise ValueError("an image of this size would take minutes")
    return torch.randn(2, _first(config, "num_channels") or 3, *size)


def candidate_inputs(model):
    """Unpadded inputs that the model may take, the fullest first."""
    torch.manual_seed(1)
    config, takes = model.config, inspect.signature(model.forward).parameters
    text = {"input_ids": torch.randint(4, 30, (2, LENGTH))} if "input_ids" in takes else {}
    media = []
    if "pixel_values" in takes:
        image = _image(config)
        frames = _first(config, "num_frames") or 2
        media += [{"pixel_values": x} for x in (image, image[:, None].repeat(1, frames, 1, 1, 1))]
    if "input_values" in takes:
        media += [{"input_values": torch.randn(2, *shape)} for shape in ([4000], [1, 4000])]
    if "input_features" in takes:
        bins = _first(
            config, "num_mel_bins", "input_feat_per_channel", "feature_projection_input_dim"
        )
        frames = 2 * (_first(config, "max_source_positions") or 32)
        shapes = (bins or 80, frames), (64, bins or 80)
        media += [{"input_features": torch.randn(2, *shape)} for shape in shapes]
    decoder = {"decoder_input_ids": torch.randint(4, 30, (2, 7))}
    extras = [decoder, {}] if "decoder_input_ids" in takes else [{}]
    mixes = [text | m for m in media] + [text] + (media if text else [])
    return [mix | extra for mix in mixes if mix for extra in extras]


def paddings(model, inputs):
    """The inputs with the second sequence unpadded, padded on the right, and on the left."""
    yield inputs
    name = next(name for name in inputs if name != "decoder_input_ids")
    if name != "pixel_values" and "attention_mask" in inspect.signature(model.forward).parameters:
        length = inputs[name].shape[1 if name == "input_features" else -1]
        right = torch.arange(length) < torch.tensor([[length], [2 * length // 3]])
        for real in (right, right.flip(1)) if name == "input_ids" else (right,):
            yield inputs | {"attention_mask": real.long()}


def outputs(model, inputs):
    """The float tensors that the model returns."""
    torch.manual_seed(2)
    result = model(**copy.deepcopy(inputs))
    values = result.values() if isinstance(result, dict) else result
    return [x for x in values if isinstance(x, torch.Tensor) and x.is_floating_point()]


def _expected(model, inputs):
    cases = []
    for padded in paddings(model, inputs):
        try:
            results = outputs(model, padded)
        except Exception:
            results = []
        if results and not any(x.isnan().any() for x in results):
            cases.append((padded, results))
        elif padded is inputs:
            break
    return cases


def tiny_model(model_type, classes=None):
    """A config, a model with eager attention, and cases of (inputs, outputs). Or None."""
    for spared in SPARED:
        try:
            kind = getattr(transformers, (classes or registry())[model_type])
            config = shrunk(transformers.AutoConfig.for_model(model_type), spared)
            with torch.device("meta"):
                sketch = kind._from_config(copy.deepcopy(config), attn_implementation="eager")
            if sum(x.numel() for x in (*sketch.parameters(), *sketch.buffers())) > MOST_PARAMETERS:
                continue
            model = build(kind, config, "eager")
            for inputs in candidate_inputs(model):
                if cases := _expected(model, inputs):
                    return config, model, cases
        except Exception:
            continue
    return None
