"""The hash that `hybrid run --json` reports as `logits_sha256`, without the cost of a process."""

import hashlib

import hybrid

PROMPT = [1, *((7 * n * n + 3 * n) % 300 + 3 for n in range(36))]
NEW_TOKENS = 6
GREEDY = hybrid.Sampling(temperature=0)


def digest(tokens):
    return hashlib.sha256(b"".join(token.logits.tobytes() for token in tokens)).hexdigest()


def generate(model, prompt=PROMPT):
    return model.generate(prompt, max_tokens=NEW_TOKENS, sampling=GREEDY, ignore_eos=True)


def logits_hash(path, **settings):
    """`settings` are those of `hybrid.load`."""
    return digest(generate(hybrid.load(path, **settings)))


def command_arguments(path):
    """For the same run through the command."""
    ids = ",".join(map(str, PROMPT))
    return ("run", "-m", path, "--prompt-ids", ids, "-n", NEW_TOKENS, "--temp", 0, "--ignore-eos")
