"""Model files in, tensors and metadata out; conversion and quantisation."""
