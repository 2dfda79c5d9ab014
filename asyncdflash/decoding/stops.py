"""This module says which tokens end an answer."""

import logging
from typing import Any

from asyncdflash.data.chat.dialect import Dialect

log = logging.getLogger(__name__)


def stop_tokens(eos: int | list[int] | None, tokenizer: Any) -> list[int]:
    """Return the generation config's `eos`, the tokenizer's, and the template's ends of a turn."""
    known = {*(eos if isinstance(eos, list) else [eos]), tokenizer.eos_token_id}
    ends = Dialect(tokenizer, None).stop_tokens if tokenizer.chat_template else []
    if unlisted := [token for token in ends if token not in known]:
        log.warning(
            "answers also stop at %s, which ends a turn in the chat template. vLLM and SGLang run "
            "past it until you add %s to eos_token_id in the target's generation_config.json",
            " and ".join(tokenizer.convert_ids_to_tokens(unlisted)),
            " and ".join(map(str, unlisted)),
        )
    return sorted(token for token in {*known, *ends} if token is not None)
