"""This package has the target write the answers that its drafter will learn from.

`job.generate` reads the prompts, a `Dialogue` decides which turns of a conversation to ask for, an
engine writes those turns, and the journal saves them so that no turn is written twice.
"""
