"""A model whose next token follows from its last one alone, so that tests know what it will write."""

from itertools import pairwise

from tests.tiny import TOKENS, tiny_arrays, write_arrays

EOS, EOT, NEWLINE = 2, 4, 3 + ord("\n")


def words(text):
    return [TOKENS.index(f"▁{word}") for word in text.split()]


CHAINS = [
    [NEWLINE, *words("one two three four five six seven"), EOS],
    [*words("cat"), *(3 + byte for byte in "猫🙂".encode()), EOT],
    words("the dog the"),
    [TOKENS.index("q"), 3 + ord("\t"), TOKENS.index("q")],
]


def scripted_model(folder):
    metadata, arrays = tiny_arrays("dense")
    metadata["tokenizer.ggml.tokens"] = [*TOKENS[:EOT], "<|eot_id|>", *TOKENS[EOT + 1 :]]
    metadata["tokenizer.ggml.token_type"][EOT] = 3
    for name, array in arrays.items():
        if name.endswith(("output.weight", "ffn_down.weight")):
            array[:] = 0
    for chain in CHAINS:
        for token, following in pairwise(chain):
            arrays["output.weight"][following] += arrays["token_embd.weight"][token] / 2
    return write_arrays(folder / "scripted.gguf", metadata, arrays)
