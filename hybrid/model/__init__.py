"""From a file to a forward pass."""
