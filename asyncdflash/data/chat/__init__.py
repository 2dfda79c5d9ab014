"""This package turns conversations into tokens with the target's chat template.

Start at `template.ChatTemplate`. It finds out what the template can express and fits the
messages to that (`dialect`), renders each answer after its prompt (`turns`), and tokenises it all.
"""
