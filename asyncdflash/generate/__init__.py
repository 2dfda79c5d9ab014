"""This package has the target write the answers that its drafter will learn from.

`job.generate` reads the prompts, and a `Dialogue` decides which turns of a conversation to ask for.
The `Journal` has each answer that was written before, an engine writes the others into it, and the
file of answers is made from them.
"""
