"""`bench` measures a running server, and says what holds its drafter back.

`job.bench` is the place to start. `server` speaks to vLLM, SGLang and llama.cpp, `timing` has them
take turns, `comparison` holds the server against the drafter's training, and `findings` draws the
conclusions from the figures.
"""
