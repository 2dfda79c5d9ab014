"""This module declares the layouts of a row. `recognise` finds the one that a file has."""

import re
from typing import NamedTuple

Names = tuple[str, ...]


class Layout(NamedTuple):
    """A layout gives the paths at which each part may stand. A row must have the first part.

    The paths start from the row, or from any object in it, since a log wraps its requests.
    """

    name: str
    parts: dict[str, Names]
    needs: Names = ()  # it is recognised by one of these paths, beside its first part
    wrappable: bool = True  # if not, its names say too little to be trusted inside an object
    finished: bool = False  # a last turn with no answer is where the chat ended, and no question
    html: bool = False  # the answers show their reasoning and tool calls as HTML


def _names(*lines: str) -> Names:
    return tuple(" ".join(lines).split())


def _settings(names: str) -> Names:
    """Return the paths of a request's settings, which may also stand in one of these objects."""
    places = _names(
        "config extra_body model_parameters optional_params optional_params.extra_body kwargs",
        "kwargs.extra_body options params invocation_params generation_config inference_config",
    )
    return (*names.split(), *(f"{place}.{name}" for place in places for name in names.split()))


MESSAGES = _names(
    "messages conversations conversation chat dialog dialogue",
    "chosen_messages prompt_messages input_messages request_messages",
)
PROMPT = _names("instruction prompt question problem query turns human message_1")
INPUT = _names("input context inputs article")
ANSWER = _names(
    "output completion response answer solution chosen assistant outputs target targets",
    "reply generation completion_message output_messages message_2",
)
SYSTEM = _names("system system_prompt system_message instructions system_instructions")
REASONING = _names("reasoning_content reasoning thinking")
TEXT, TOKENS = _names("text content"), _names("input_ids token_ids")
MASKS = _names("loss_mask completion_mask assistant_masks assistant_mask labels attention_mask")
REQUEST = _names(
    "request request_body request_json request_data request_payload",
    "req req_body req_payload raw_request proxy_server_request",
)

_TOOLS = (*_settings("tools"), "functions")
_CHAT = {"answer": ANSWER, "reasoning": REASONING, "system": SYSTEM, "tools": _TOOLS}
_GEMINI = _CHAT | {"system": _settings("system_instruction")}
_CONVERSE = {"messages": ("messages",), **_CHAT, "tools": ("tool_config.tools",)}
_WEBUI: dict[str, Names] = {"messages": ("messages",), "system": ("params.system", "system")}
_PROMPTED = _CHAT | {"input": INPUT, "history": ("history",)}

# The first that fits is the row's.
LAYOUTS = (
    Layout("SWE-agent", {"messages": ("history",)}, needs=("trajectory",), finished=True),
    Layout("Open WebUI", _WEBUI, needs=("history.current_id",), html=True),
    Layout("Gemini", {"messages": ("contents",), **_GEMINI}, needs=("contents",)),
    Layout("Gemini", {"prompt": ("contents",), **_GEMINI}, needs=("model",)),
    Layout("Bedrock's Converse", _CONVERSE, needs=("inference_config", "tool_config.tools")),
    Layout("messages", {"messages": MESSAGES, **_CHAT}),
    Layout("prompt", {"prompt": PROMPT, **_PROMPTED}),
    Layout("model and input", {"prompt": ("input",), **_PROMPTED}, needs=("model",)),
    Layout("user and assistant", {"prompt": ("user",), **_PROMPTED}, wrappable=False),
    Layout("input", {"prompt": INPUT, **_PROMPTED}),
    Layout("token ids", {"tokens": TOKENS, "text": TEXT}, wrappable=False),
    Layout("text and answer", {"prompt": TEXT, **_CHAT}, needs=ANSWER, wrappable=False),
    Layout("plain text", {"text": TEXT}, wrappable=False),
    Layout("axolotl's segments", {"segments": ("segments",)}, wrappable=False),
    Layout("request", {"prompt": REQUEST, **_CHAT}, wrappable=False),
)
# This is for a row with no request: half of a batch, or an answer that repeats its prompt.
ANSWER_ALONE = Layout("answer", {"messages": (), **_CHAT})
# These are for `data.columns`, by the part that it names.
NAMED = {
    "messages": Layout("data.columns", {"messages": (), **_CHAT, "answer": ()}),
    "prompt": Layout("data.columns", {"prompt": (), **_PROMPTED, "input": ()}),
    "tokens": Layout("data.columns", {"tokens": (), "text": ()}),
    "segments": Layout("data.columns", {"segments": ()}),
    "text": Layout("data.columns", {"text": ()}),
}
# A row with one of these columns is a list of rows, which the JMESPath expression picks out.
ROWS_INSIDE = {"observations": "observations[?type=='GENERATION']"}  # Langfuse

PART = {name: part for one in LAYOUTS[::-1] for part, names in one.parts.items() for name in names}
PART |= dict.fromkeys(INPUT, "input") | dict.fromkeys(TEXT, "text") | {"history": "history"}
MAIN = {name for one in LAYOUTS for name in next(iter(one.parts.values()))} - {"history"}
PARTS = (*dict.fromkeys(part for one in LAYOUTS for part in one.parts),)
# These give way to an earlier name of their part. Any two others are two readings of the row.
SECONDARY = {
    *_names("query turns human user solution target targets chosen result"),
    *TEXT,
    *TOKENS,
    *REQUEST,
}
MAY_BE_A_NUMBER = _names("answer solution target targets")  # Elsewhere one may be a count.

# A log keeps its request in an object with such a name.
A_REQUEST = re.compile(r"(\b|_)(req|request|inputs?|body|params|payload|prompt|query)(\b|_)")
# It keeps its reply under one of these, or of the answer's names, and then under any of `INSIDE`.
REPLY = _names(
    "response_body response_json response_data response_payload response_obj raw_response",
    "resp resp_body resp_payload res res_body result",
)
INSIDE = {*ANSWER, *REPLY, *TEXT, *_names("body data json output_body_json message messages")}
INSIDE |= {"output_text", "value", "choices", "candidates"}
NO_REQUEST = re.compile(rf"(^|\.)({'|'.join(ANSWER + REPLY)}|rejected\w*|usage\w*|token_\w+)\.")

# These facts about a row stand beside its request, or on the way to its reply.
OF_THE_REQUEST = {
    "thinking": _names("reasoning thinking think") + _settings("enable_thinking reasoning_effort"),
    "options": _settings("chat_template_kwargs"),
    "temperature": _settings("temperature"),
    "previous": _names("previous_response_id"),
    "verdict": _names("label kto_tag"),  # of unpaired preference data
    "batch": _names("custom_id request_id key"),
    "log": _names("request_id trace_id session_id timestamp ts created_at usage"),
}
OF_THE_REPLY = {
    "error": _names(
        "error error_str error_message error_code exception", "prompt_feedback.block_reason"
    ),
    "status": _names("status status_code http_status response_status"),
    "level": _names("level type"),
    "success": _names("success"),
    "ending": _names("finish_reason stop_reason done_reason incomplete_details"),
    "id": _names("id"),
    "length": _names(
        "usage.completion_tokens usage.output_tokens usage_metadata.candidates_token_count",
        "eval_count output_token_count",
    ),
}

# An object with one of these is a row, and no wrapper of rows.
OF_A_ROW = (MAIN | {"custom_id", "trajectory", "assistant", "choices", "candidates"}) - {"user"}
# Inside an object, only these names can change how a row is read.
_LISTS = (PART, INSIDE, *OF_THE_REQUEST.values(), *OF_THE_REPLY.values(), ("role", "tool_calls"))
NAMES = {p.split(".")[-1] for paths in (*_LISTS, *(one.needs for one in LAYOUTS)) for p in paths}

MEDIA = _names("image images image_path image_paths image_url video videos audio audios")
# Nobody expects these to be learned, so they are not reported as unread.
BOOKKEEPING = re.compile(
    r"(.*_)?(u?u?ids?|idx|index|time|timestamp|at|date|url|headers|usage|metadata|model|tags)"
    r"|ts|created|meta|object|method|status|user|user_agent|stop|source|category|license|name"
    r"|rejected.*|.*_(reason|version|parameters)|response_format|tool_choice|answer_tokens"
)
