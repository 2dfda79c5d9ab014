"""Prompt lookup, the baseline that needs no training: propose what followed these tokens before."""

LONGEST_MATCH = 3


def propose(tokens: list[int], count: int) -> list[int]:
    """Up to `count` tokens that followed the latest earlier occurrence of the longest suffix."""
    for size in range(LONGEST_MATCH, 0, -1):
        suffix = tokens[-size:]
        for end in range(len(tokens) - 1, size - 1, -1):
            if tokens[end - size : end] == suffix:
                return tokens[end : end + count]
    return []


def replay(prompt: list[int], answer: list[int], block_size: int) -> list[int]:
    """The tokens that each verification would commit on the way to `answer`.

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
    """The length of the common beginning."""
    differences = (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))
