"""This package turns conversations into tokens with the target's chat template.

Start at `template.ChatTemplate`. It finds out what the template can express (`dialect`), fits the
messages to that (`adapt`), renders each answer after its prompt (`turns`, `chains`), and tokenises
the text.
"""
