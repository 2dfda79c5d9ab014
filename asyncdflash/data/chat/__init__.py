"""This package turns conversations into tokens with the target's chat template.

Start at `template.ChatTemplate`. It finds out what the template can express (`dialect`), fits the
messages to that (`adapt`), renders each answer after its prompt (`turns`), and tokenises the
text. Ids that a file brings along are used only if they are the target's own (`ids`).
"""
