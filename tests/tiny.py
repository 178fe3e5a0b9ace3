"""Tiny seeded models, whose bytes are the same on every machine: they are made from integers alone."""

import numpy as np

from hybrid.formats.encode import encode
from hybrid.formats.gguf_writer import NewTensor, write_gguf

WORDS = ["▁" + word for word in ("one", "two", "three", "four", "five", "six", "seven", "the", "cat", "dog")]
PIECES = sorted({word[:n] for word in WORDS for n in range(1, len(word) + 1)} | set("abcdefghijklmnopqrstuvwxyz"))
TOKENS = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *PIECES]
KINDS = ("dense", "experts", "predictor")


def noise(rng, *shape):
    """Roughly normal, with unit variance."""
    words = rng.bit_generator.random_raw(int(np.prod(shape))).view(np.uint16).reshape(*shape, 4)
    return ((words.sum(axis=-1, dtype=np.int64) - 131070) / 37837).astype(np.float32)


def tiny_arrays(kind, seed=0, width=128, neurons=None, layers=2, heads=4, kv_heads=2, experts=8, used=2):
    """Metadata and float32 arrays by name, for a test to change before `write_arrays`."""
    rng, keys = np.random.default_rng(seed), width // heads * kv_heads
    neurons = neurons or (64 if kind == "experts" else 768)
    architecture = "granitemoe" if kind == "experts" else "llama"
    sizes = {
        "block_count": layers,
        "context_length": 256,
        "embedding_length": width,
        "feed_forward_length": neurons,
        "attention.head_count": heads,
        "attention.head_count_kv": kv_heads,
        "attention.layer_norm_rms_epsilon": 1e-5,
    }
    shapes = {"attn_q": (width, width), "attn_k": (keys, width), "attn_v": (keys, width), "attn_output": (width, width)}
    if kind == "experts":
        sizes |= {"expert_count": experts, "expert_used_count": used, "logit_scale": 1.0}
        shapes |= dict.fromkeys(("ffn_gate_exps", "ffn_up_exps"), (experts, neurons, width))
        shapes |= {"ffn_down_exps": (experts, width, neurons), "ffn_gate_inp": (experts, width)}
    else:
        shapes |= dict.fromkeys(("ffn_gate", "ffn_up"), (neurons, width))
        sparse = {"ffn_down_t": (neurons, width), "fc1": (32, width), "fc2": (neurons, 32)}
        shapes |= sparse if kind == "predictor" else {"ffn_down": (width, neurons)}
    arrays = {"token_embd.weight": noise(rng, len(TOKENS), width), "output_norm.weight": 1 + noise(rng, width) / 8}
    arrays["output.weight"] = noise(rng, len(TOKENS), width) / 4
    for layer in range(layers):
        for name in ("attn_norm", "ffn_norm"):
            arrays[f"blk.{layer}.{name}.weight"] = 1 + noise(rng, width) / 8
        for name, shape in shapes.items():
            inputs = shape[0] if name == "ffn_down_t" else shape[-1]
            arrays[f"blk.{layer}.{name}.weight"] = noise(rng, *shape) / np.sqrt(np.float32(inputs))
    metadata = {
        "general.architecture": architecture,
        **{f"{architecture}.{key}": value for key, value in sizes.items()},
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": TOKENS,
        "tokenizer.ggml.scores": [float(len(token)) for token in TOKENS],
        "tokenizer.ggml.token_type": [2, 3, 3] + [6] * 256 + [1] * len(PIECES),
        "tokenizer.ggml.bos_token_id": 1,
        "tokenizer.ggml.eos_token_id": 2,
    }
    return metadata, arrays


def _renamed(metadata, architecture, **sizes):
    old = metadata["general.architecture"]
    renamed = {key.replace(f"{old}.", f"{architecture}."): value for key, value in metadata.items()}
    return renamed | {"general.architecture": architecture} | {f"{architecture}.{k}": v for k, v in sizes.items()}


def smallthinker_arrays(window, gating):
    metadata, arrays = tiny_arrays("experts", layers=5)
    sizes = {"expert_feed_forward_length": 64, "expert_gating_func": gating, "attention.sliding_window": window}
    return _renamed(metadata, "smallthinker", context_length=8192, logit_scale=None, **sizes), arrays


def falcon_arrays(second_norm):
    metadata, arrays = tiny_arrays("dense")
    for block in ("blk.0", "blk.1"):
        arrays[f"{block}.attn_qkv.weight"] = np.concatenate([arrays.pop(f"{block}.attn_{x}.weight") for x in "qkv"])
        norm, _ = arrays.pop(f"{block}.ffn_norm.weight"), arrays.pop(f"{block}.ffn_gate.weight")
        arrays |= {f"{block}.attn_norm_2.weight": norm} if second_norm else {}
    arrays |= {name.replace("weight", "bias"): array[::-1] - 1 for name, array in arrays.items() if "norm" in name}
    return _renamed(metadata, "falcon", **{"attention.layer_norm_epsilon": 1e-5}), arrays


def write_arrays(path, metadata, arrays, type_name="Q8_0"):
    def tensor(name, values):
        kind = type_name if values.ndim > 1 and name.endswith("weight") and "gate_inp" not in name else "F32"
        return NewTensor(name, values.shape, kind, lambda: values if kind == "F32" else encode(values, kind))

    write_gguf(path, metadata, [tensor(*item) for item in arrays.items()], powerinfer="blk.0.fc1.weight" in arrays)
    return path


def tiny_model(folder, kind, type_name="Q8_0", seed=0, **sizes):
    """Write a model of one of the `KINDS`, and return its path."""
    return write_arrays(folder / f"{kind}-{type_name}-{seed}.gguf", *tiny_arrays(kind, seed, **sizes), type_name)
