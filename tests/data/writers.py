"""A plain conversation, written out in each layout and wrapper that logs and trainers use."""

import json


def function(call):
    return {
        "name": call["function"]["name"],
        "arguments": json.loads(call["function"]["arguments"]),
    }


def parts(message, thought, text, call):
    """A message's reasoning, text and calls, each written by the function given."""
    written = [thought(message["reasoning_content"])] if "reasoning_content" in message else []
    written += [text(message["content"])] if message["content"] else []
    return written + [call(function(one)) for one in message.get("tool_calls", ())]


def system_apart(messages, key):
    first = messages[0]
    return ({key: first["content"]}, messages[1:]) if first["role"] == "system" else ({}, messages)


def openai(messages, tools):
    choice = {"index": 0, "message": messages[-1], "finish_reason": "stop"}
    request = {"model": "m", "messages": messages[:-1], "tools": tools, "user": "u1"}
    return request, {"id": "r", "object": "chat.completion", "choices": [choice]}


def items(messages):
    found = []
    for m in messages:
        if m["role"] == "tool":
            found.append({"type": "function_call_output", "call_id": "c", "output": m["content"]})
            continue
        kind = "output_text" if m["role"] == "assistant" else "input_text"
        found += parts(
            m,
            lambda t: {"type": "reasoning", "content": [{"type": "reasoning_text", "text": t}]},
            lambda t, m=m, kind=kind: {"role": m["role"], "content": [{"type": kind, "text": t}]},
            lambda f: f | {"type": "function_call", "arguments": json.dumps(f["arguments"])},
        )
    return found


def responses(messages, tools):
    system, messages = system_apart(messages, "instructions")
    flat = [{"type": "function", **tool["function"]} for tool in tools]
    request = {"model": "m", "input": items(messages[:-1]), "tools": flat, "user": "u1", **system}
    request["text"] = {"format": {"type": "text"}}
    return request, {"object": "response", "status": "completed", "output": items(messages[-1:])}


def blocks(message):
    if message["role"] == "tool":
        result = {"type": "tool_result", "tool_use_id": "c", "content": message["content"]}
        return {"role": "user", "content": [result]}
    content = parts(
        message,
        lambda t: {"type": "thinking", "thinking": t, "signature": "s"},
        lambda t: {"type": "text", "text": t},
        lambda f: {"type": "tool_use", "id": "c", "name": f["name"], "input": f["arguments"]},
    )
    return {"role": message["role"], "content": content}


def anthropic(messages, tools):
    system, messages = system_apart(messages, "system")
    functions = [tool["function"] for tool in tools]
    flat = [{"name": one["name"], "input_schema": one["parameters"]} for one in functions]
    request = {"model": "m", "messages": [*map(blocks, messages[:-1])], "tools": flat, **system}
    return request, blocks(messages[-1]) | {"type": "message", "stop_reason": "end_turn"}


def converse_blocks(message):
    if message["role"] == "tool":
        result = {"toolUseId": "c", "content": [{"text": message["content"]}]}
        return {"role": "user", "content": [{"toolResult": result}]}
    content = parts(
        message,
        lambda t: {"reasoningContent": {"reasoningText": {"text": t, "signature": "s"}}},
        lambda t: {"text": t},
        lambda f: {"toolUse": {"toolUseId": "c", "name": f["name"], "input": f["arguments"]}},
    )
    return {"role": message["role"], "content": content}


def converse(messages, tools):
    system, messages = system_apart(messages, "system")
    functions = [tool["function"] for tool in tools]
    specs = [{"name": f["name"], "inputSchema": {"json": f["parameters"]}} for f in functions]
    request = {
        "messages": [*map(converse_blocks, messages[:-1])],
        "system": [{"text": text} for text in system.values()],
        "toolConfig": {"tools": [{"toolSpec": spec} for spec in specs]},
        "inferenceConfig": {"temperature": 0.5},
    }
    return request, {"output": {"message": converse_blocks(messages[-1])}, "stopReason": "end_turn"}


def gemini_content(message):
    if message["role"] == "tool":
        result = {"name": "weather", "response": message["content"]}
        return {"role": "user", "parts": [{"functionResponse": result}]}
    written = parts(
        message,
        lambda t: {"text": t, "thought": True},
        lambda t: {"text": t},
        lambda f: {
            "thoughtSignature": "s",
            "functionCall": {"name": f["name"], "args": f["arguments"]},
        },
    )
    return {"role": message["role"].replace("assistant", "model"), "parts": written}


def gemini(messages, tools):
    system, messages = system_apart(messages, "systemInstruction")
    request = {key: {"parts": [{"text": text}]} for key, text in system.items()}
    request["contents"] = [*map(gemini_content, messages[:-1])]
    request["tools"] = [{"functionDeclarations": [tool["function"]]} for tool in tools]
    candidate = {"content": gemini_content(messages[-1]), "finishReason": "STOP"}
    return request, {"candidates": [candidate], "modelVersion": "m"}


def halves(text):
    return [text[: len(text) // 2], text[len(text) // 2 :]]


def over_the_wire(chunks):
    if isinstance(chunks, dict):
        return json.dumps(chunks)
    return "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks) + "data: [DONE]\n\n"


def streamed(reply):
    """The chunks in which an API would have sent a reply."""
    if "stopReason" in reply:
        return reply  # Bedrock logs the stream of Converse as a whole reply.
    if "candidates" in reply:
        pieces = [
            one
            for part in reply["candidates"][0]["content"]["parts"]
            for one in (
                [part | {"text": h} for h in halves(part["text"])] if "text" in part else [part]
            )
        ]
        candidates = [{"content": {"role": "model", "parts": [piece]}} for piece in pieces]
        return [{"candidates": [one]} for one in (*candidates, {"finishReason": "STOP"})]
    if "output" in reply:
        return [{"type": "response.created"}, {"type": "response.completed", "response": reply}]
    if "content" in reply:
        chunks = [{"type": "message_start"}]
        for index, block in enumerate(reply["content"]):
            key = "input" if block["type"] == "tool_use" else block["type"]
            empty = block | {key: {} if key == "input" else ""}
            chunks.append({"type": "content_block_start", "index": index, "content_block": empty})
            for half in halves(json.dumps(block[key]) if key == "input" else block[key]):
                delta = {"partial_json" if key == "input" else key: half}
                chunks.append({"type": "content_block_delta", "index": index, "delta": delta})
        return [*chunks, {"type": "message_delta", "delta": {"stop_reason": "end_turn"}}]
    message = reply["choices"][0]["message"]
    deltas = [{k: h} for k in ("reasoning_content", "content") for h in halves(message.get(k, ""))]
    for index, call in enumerate(message.get("tool_calls", ())):
        first, rest = halves(call["function"]["arguments"])
        for piece in ({"name": call["function"]["name"], "arguments": first}, {"arguments": rest}):
            deltas.append({"tool_calls": [{"index": index, "function": piece}]})
    choices = [{"delta": delta} for delta in deltas] + [{"delta": {}, "finish_reason": "stop"}]
    return [{"object": "chat.completion.chunk", "choices": [choice]} for choice in choices]


def dotted(name, value):
    return {f"{name}.{key}": item for key, item in value.items()}


APIS = [openai, responses, anthropic, converse, gemini]
WRAPPERS = {
    "side by side": lambda q, a: [{"ts": 1, "user": "alice", "request": q, "response": a}],
    "flat": lambda q, a: [q | a],
    "flat request": lambda q, a: [q | {"response": a}],
    "strings": lambda q, a: [{"request_body": json.dumps(q), "response_body": json.dumps(a)}],
    "strings as a prompt": lambda q, a: [{"prompt": json.dumps(q), "response": json.dumps(a)}],
    "a trace": lambda q, a: [{"name": "call", "inputs": q, "outputs": a, "error": None}],
    "camel case": lambda q, a: [{"reqPayload": q, "respPayload": a, "statusCode": 200}],
    "http": lambda q, a: [
        {"log": {"request": {"url": "/v1", "body": q}, "response": {"status": 200, "body": a}}}
    ],
    "unusual names": lambda q, a: [{"sent": q, "received": a}],
    "dotted": lambda q, a: [dotted("request", q) | dotted("response", a)],
    "a span": lambda q, a: [
        {"attributes": {"input.value": json.dumps(q), "output.value": json.dumps(a)}}
    ],
    "a batch": lambda q, a: [
        {"custom_id": "1", "method": "POST", "body": q},
        {"id": "b", "custom_id": "1", "response": {"status_code": 200, "body": a}, "error": None},
    ],
    "a message batch": lambda q, a: [
        {"custom_id": "1", "result": {"type": "succeeded", "message": a}},
        {"custom_id": "1", "params": q},
    ],
    "an invocation log": lambda q, a: [
        {"requestId": "r1", "input": {"inputBodyJson": q}, "output": {"outputBodyJson": a}}
    ],
    "chunks": lambda q, a: [{"request": q, "response": streamed(a)}],
    "events": lambda q, a: [{"request": q, "response": over_the_wire(streamed(a))}],
}


def swift(messages, tools):
    split = []
    for m in messages:
        if m["role"] != "assistant":
            split.append(m | {"role": m["role"].replace("tool", "tool_response")})
            continue
        split += parts(
            m,
            lambda t: {"role": "assistant", "reasoning_content": t},
            lambda t: {"role": "assistant", "content": t},
            lambda f: {"role": "tool_call", "content": json.dumps(f)},
        )
    return {"messages": split, "tools": json.dumps(tools)}


def llama_factory(messages, tools):
    def typed(kind, write=str):
        return lambda value: {"type": kind, "value": write(value)}

    kinds = typed("reasoning"), typed("text"), typed("tool_call", json.dumps)
    turns = [{"role": m["role"], "content": parts(m, *kinds), "loss_weight": 1.0} for m in messages]
    return {"messages": turns, "tools": json.dumps([tool["function"] for tool in tools])}


def padded(messages, tools):
    """As `datasets` gives rows back, with every key that any object in that place has."""
    keys = dict.fromkeys(["content", "reasoning_content", "tool_calls"])
    tools = json.loads(json.dumps(tools))
    for tool in tools:
        tool["function"]["parameters"]["properties"]["other"] = None
    turns = []
    for m in messages:
        calls = [function(call) for call in m.get("tool_calls", ())]
        calls = [{"function": f | {"arguments": f["arguments"] | {"other": None}}} for f in calls]
        turns.append(keys | m | {"tool_calls": calls or None})
    return {"messages": turns, "tools": tools}


TRAINERS = {
    "ms-swift": swift,
    "LLaMA-Factory": llama_factory,
    "padded": padded,
    "prompt and completion": lambda m, t: {"prompt": m[:-1], "completion": m[-1:], "tools": t},
    "preference": lambda m, t: {"chosen": m, "rejected": m[:-1], "tools": t},
    "strings": lambda m, t: {"conversations": json.dumps(m), "tools": json.dumps(t)},
}
