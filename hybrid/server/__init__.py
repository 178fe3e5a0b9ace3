"""`hybrid serve`: the HTTP routes of OpenAI and llama.cpp, over the batching engine."""
