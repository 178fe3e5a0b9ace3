"""Scripts for maintainers. Those that import each other run as `python -m tools.NAME`."""
