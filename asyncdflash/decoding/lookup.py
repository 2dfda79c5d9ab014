"""Prompt lookup is the baseline with no training: it proposes what followed these tokens before."""

LONGEST_MATCH = 3


def propose(tokens: list[int], count: int) -> list[int]:
    """Return up to `count` tokens that followed the longest suffix when it last occurred."""
    for size in range(LONGEST_MATCH, 0, -1):
        suffix = tokens[-size:]
        for end in range(len(tokens) - 1, size - 1, -1):
            if tokens[end - size : end] == suffix:
                return tokens[end : end + count]
    return []


def replay(prompt: list[int], answer: list[int], block_size: int) -> list[int]:
    """Return how many tokens each verification would commit on the way to `answer`.

    A proposal that is not random is accepted exactly when the target chooses the same token, so a
    finished answer, greedy or sampled, decides every round with no forward pass.
    """
    rounds = []
    done = 1  # The first token comes from reading the prompt.
    while done < len(answer):
        proposal = propose(prompt + answer[:done], block_size - 1)
        rounds.append(min(agreement(proposal, answer[done:]) + 1, len(answer) - done))
        done += rounds[-1]
    return rounds


def agreement(first: list[int], second: list[int]) -> int:
    """Return the length of the two lists' common beginning."""
    differences = (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))
