"""The arithmetic in plain torch operations. This is the specification, and it runs on any torch device."""
