"""This package turns the user's files into the conversations and anchors of each step.

`read` makes conversations of files, `chat` makes tokens of conversations, and `store` keeps the
tokens on disk. `steps` chooses what each step learns from, `batch` lays a micro-batch out as
arrays, and `traffic` tells how a log's requests were served. Nothing here imports torch.
"""
