"""This package reads files and logs into conversations. Start at `reader.read_conversations`.

A *row* is one record of a data file. Its *layout* is the way in which its columns hold a
conversation. A *part* is what one column stands for, such as the prompt or the answer. An
*envelope* is an object in which a log has wrapped a request or a reply.
"""
