"""Hugging Face folders, read as the GGUF that llama.cpp would convert them to."""
