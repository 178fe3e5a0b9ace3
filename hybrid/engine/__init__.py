"""Generation: sampling, batching and timings."""
