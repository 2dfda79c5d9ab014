"""This package reads files and logs into conversations. Start at `reader.read_conversations`.

A *row* is one record of a file, and a *path* names a value in it, as `request.messages` does. A
*layout* gives the path to each *part* of a conversation, such as the prompt or the answer.
"""
