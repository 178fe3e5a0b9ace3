"""The Numba kernels, and the back end that queues them."""
