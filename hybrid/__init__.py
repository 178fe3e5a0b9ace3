"""Hybrid runs a language model on a PC whose GPU is too small for it."""
