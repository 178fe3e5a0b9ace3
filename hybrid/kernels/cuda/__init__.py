"""The GPU back end, in Triton. `docs/gpu.md` describes it. Importing this package imports neither torch nor Triton."""
