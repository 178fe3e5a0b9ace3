"""The back ends. `reference` is the specification, and every other back end equals it bit for bit."""
