"""This package turns the user's files into the conversations and anchors of each step.

`read` makes conversations of files, `chat` makes tokens of conversations, and `store` keeps the
tokens on disk. `steps` and `mix` choose what each step learns from, and `batch` lays a micro-batch
out as arrays. Nothing here imports torch.
"""
