"""A model as its file defines it, checked and on no device yet."""

import math
from dataclasses import dataclass, replace

import numpy as np

from hybrid.formats.gguf_file import ModelFile, Tensor
from hybrid.kernels import arithmetic as spec
from hybrid.kernels.interface import AttentionShape, Floats, Linear, Norm
from hybrid.model.architectures import Architecture, find_architecture
from hybrid.model.ffn_description import SELECTORS_KEY, SELECTORS_VERSION, FfnDescription, describe_ffn
from hybrid.model.fields import Fields, slice_linear
from hybrid.model.options import DEFAULT_CONTEXT, Options
from hybrid.model.rope import Rope, plain_speeds, read_rope

MAX_LAYERS = 1024
_GEMMA_27B_LAYERS = 62  # the one Gemma 3 whose attention scale is not its head size's; no key says so


@dataclass(frozen=True)
class LayerDescription:
    name: str
    norms: dict[str, Norm]  # attention and ffn; perhaps query, key, attention_out and ffn_out
    qkv: tuple[Linear, Linear, Linear]
    attention_out: Linear
    attention: AttentionShape
    sinks: Floats | None
    rope: int | None  # an index into the model's `ropes`
    ffn: FfnDescription

    @property
    def trunk_matrices(self) -> list[Linear]:
        return [*self.qkv, self.attention_out, *self.ffn.selector_matrices]


@dataclass(frozen=True)
class Description:
    file: ModelFile
    name: str  # of the architecture
    architecture: Architecture
    options: Options  # with the context and the batch resolved
    context: int
    trained_context: int
    embedding: Tensor
    positions: Tensor | None
    layers: list[LayerDescription]
    output_norm: Norm
    output: Linear
    ropes: list[Rope]
    embedding_scale: float
    residual_scale: float
    logit_divisor: float

    @property
    def width(self) -> int:
        return self.embedding.width

    @property
    def vocabulary(self) -> int:
        return self.output.weight.rows

    @property
    def matrices(self) -> list[Linear]:
        return [
            self.output,
            *(m for layer in self.layers for m in (*layer.trunk_matrices, *layer.ffn.weights.matrices)),
        ]


def describe(file: ModelFile, options: Options) -> Description:
    name, architecture = find_architecture(file)
    fields = Fields(file, name)
    if not file.tensors:
        raise fields.error("it holds a vocabulary and no weights. Only `hybrid tokenize` can use it.")
    if (version := file.get(SELECTORS_KEY, int, SELECTORS_VERSION)) != SELECTORS_VERSION:
        raise fields.error(f"its selectors are of version {version}, from a later Hybrid. Upgrade Hybrid.")
    _refuse_variants(fields)
    width = fields.size("embedding_length", most=spec.MAX_WIDTH)
    embedding = fields.tensor("token_embd.weight", -1, width)
    positions = fields.tensor("position_embd.weight", -1, width) if architecture.rope == "none" else None
    trained = positions.rows - architecture.first_position if positions else fields.size("context_length", most=1 << 32)
    context = options.context or min(trained, DEFAULT_CONTEXT if options.context is None else spec.MAX_CONTEXT)
    if positions and not 0 < context <= trained:
        raise fields.error(f"it has embeddings for {trained} positions, too few for a context of {context}.")
    options = replace(options, context=context, batch=min(options.batch, context * options.slots))

    count = fields.size("block_count", most=MAX_LAYERS)
    shape = _attention_shape(fields, options, context, width, count)
    layers = [_layer(fields, architecture, index, shape, width, options.dense) for index in range(count)]
    description = Description(
        file,
        name,
        architecture,
        options,
        context,
        trained,
        embedding,
        positions,
        layers,
        _norm(fields, architecture, "output_norm", width),
        fields.linear("output", embedding.rows, width) if fields.has("output.weight") else Linear(embedding),
        [] if positions else _ropes(fields, architecture, shape),
        math.sqrt(width) if architecture.scaled_embedding else fields.factor("embedding_scale"),
        fields.factor("residual_scale"),
        fields.factor("logit_scale"),
    )
    if fields.unused:
        raise fields.error(f"the tensor {next(iter(fields.unused))} has no place in a {name} model as Hybrid runs it.")
    downs = [layer.ffn.weights.down for layer in layers]
    for linear in description.matrices:
        if linear.weight.width > spec.MAX_WIDTH and not any(linear is down for down in downs):
            raise fields.error(f"the tensor {linear.weight.name} is wider than the limit of {spec.MAX_WIDTH}.")
    return description


def _refuse_variants(fields: Fields) -> None:
    """Keys that change a model's mathematics and none of its tensors, so that it would run and be wrong."""
    if fields.get("final_logit_softcapping", float, 0.0):
        raise fields.error("models that soft-cap their logits are not supported.")
    # This key is Granite's switch for RoPE.
    if fields.architecture.startswith("granite") and not fields.get("rope.scaling.finetuned", bool, True):
        raise fields.error("Granite models without RoPE are not supported.")
    if not fields.get("attention.causal", bool, True):
        raise fields.error("its attention looks both ways, as an embedding model's does. Use a model that writes text.")
    if "prism.hadamard.version" in fields.file.metadata:
        raise fields.error("its weights are stored rotated (prism.hadamard), which is not supported. Use another file.")


def _attention_shape(fields: Fields, options: Options, context: int, width: int, layers: int) -> AttentionShape:
    heads = fields.size("attention.head_count", most=1024)
    kv_heads = fields.size("attention.head_count_kv", heads, most=heads)
    size = fields.size("attention.key_length", width // heads, least=2, most=spec.MAX_HEAD_SIZE)
    if heads % kv_heads or fields.size("attention.value_length", size) != size:
        raise fields.error("its heads must share KV heads evenly, and keys and values must have one size.")
    scale_size = width // heads if fields.architecture == "gemma3" and layers == _GEMMA_27B_LAYERS else size
    scale = fields.number("attention.scale", 0.0, least=0, most=1e3) or 1 / math.sqrt(scale_size)
    window = fields.size("attention.sliding_window", 0, least=0, most=1 << 32)
    types = (options.cache_type_k, options.cache_type_v)
    return AttentionShape(heads, kv_heads, size, scale, context, window, options.slots, *types)


def _ropes(fields: Fields, architecture: Architecture, shape: AttentionShape) -> list[Rope]:
    size = fields.size("rope.dimension_count", shape.head_size, least=2, most=shape.head_size) // 2 * 2
    ropes = [read_rope(fields, size, shape.context, architecture.yarn_truncates)]
    if architecture.window_rope_base:
        base = fields.number("rope.freq_base_swa", architecture.window_rope_base, least=1.001)
        ropes.append(Rope(tuple(plain_speeds(base, size))))
    return ropes


def _has_window(fields: Fields, architecture: Architecture, index: int) -> bool:
    pattern = fields.file.metadata.get(f"{fields.architecture}.attention.sliding_window_pattern")
    if isinstance(pattern, np.ndarray) and index < len(pattern):
        return bool(pattern[index])
    period = fields.size("attention.sliding_window_pattern", architecture.window_period, least=0)
    return not period or index % period != (0 if architecture.global_first else period - 1)


def _norm(fields: Fields, architecture: Architecture, stem: str, size: int) -> Norm:
    key = "attention.layer_norm_epsilon" if architecture.layer_norm else "attention.layer_norm_rms_epsilon"
    # PowerInfer reads no epsilon for OPT, and its files carry none.
    default = (0.0,) if fields.architecture == "opt" else ()
    epsilon = 0.0 if default and fields.file.powerinfer else fields.number(key, *default, least=0, most=1)
    return Norm(
        fields.values(f"{stem}.weight", size), epsilon, fields.optional(f"{stem}.bias", size), architecture.layer_norm
    )


def _layer(
    fields: Fields, architecture: Architecture, index: int, shape: AttentionShape, width: int, dense: bool
) -> LayerDescription:
    block = f"blk.{index}"
    stems = {
        "attention": "attn_norm_2" if fields.has(f"{block}.attn_norm_2.weight") else "attn_norm",
        "ffn": architecture.ffn_norm,
    }
    if architecture.post_norms:
        stems |= {"attention_out": "post_attention_norm", "ffn_out": "post_ffw_norm"}
    norms = {role: _norm(fields, architecture, f"{block}.{stem}", width) for role, stem in stems.items()}
    if architecture.qk_norms:
        norms["query"], norms["key"] = (
            _norm(fields, architecture, f"{block}.attn_{x}_norm", shape.head_size) for x in "qk"
        )

    queries, keys = shape.heads * shape.head_size, shape.kv_heads * shape.head_size
    if fields.has(f"{block}.attn_qkv.weight"):
        fused = fields.linear(f"{block}.attn_qkv", queries + 2 * keys, width)
        q, k, v = (
            slice_linear(fused, start, start + rows)
            for start, rows in ((0, queries), (queries, keys), (queries + keys, keys))
        )
    else:
        q, k, v = (
            fields.linear(f"{block}.attn_{x}", rows, width) for x, rows in (("q", queries), ("k", keys), ("v", keys))
        )

    windowed = shape.window > 0 and _has_window(fields, architecture, index)
    turns = architecture.rope != "none" and (windowed or architecture.global_rope or not shape.window)
    return LayerDescription(
        f"layer {index}",
        norms,
        (q, k, v),
        fields.linear(f"{block}.attn_output", width, queries),
        shape if windowed else replace(shape, window=0),
        fields.optional(f"{block}.attn_sinks.weight", shape.heads),
        int(windowed and architecture.window_rope_base > 0) if turns else None,
        describe_ffn(fields, architecture, block, width, dense),
    )
