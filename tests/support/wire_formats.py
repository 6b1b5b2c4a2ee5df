"""Each provider's HTTP format: the rules that a request must obey, and how a reply looks."""

import base64
import hashlib
import json
import re
import uuid


class RefusedError(Exception):
    pass


def need(condition, message):
    if not condition:
        raise RefusedError(message)


def format_for(path, body):
    if "/v1/messages" in path:
        return Anthropic(path, body)
    if "enerateContent" in path:
        return Gemini(path, body)
    if path.endswith("/api/chat"):
        return Ollama(path, body)
    if path.endswith("/responses"):
        return Responses(path, body)
    return (Mistral if "mistral" in body.get("model", "") else ChatCompletions)(path, body)


def check_order(steps):
    """`steps` are (role, ids): the calls of an assistant step, or those a tool step answers."""
    need(steps and steps[0][0] == "user", "the conversation must start with a user message")
    need(steps[-1][0] != "assistant", "the conversation must end with a user or tool message")
    waiting, previous = [], None
    for role, ids in steps:
        need(role in ("user", "assistant", "tool"), f"a {role} message must come first")
        if role == "tool":
            for id_ in ids:
                need(id_ in waiting, "a tool result must answer a call in the message before it")
                waiting.remove(id_)
        else:
            need(not waiting, "every tool call must be followed by its result")
            need((previous, role) != ("tool", "user"), "a user message cannot follow a tool result")
            waiting = list(ids)
        previous = role
    need(not waiting, "every tool call must be followed by its result")


def check_unique(call_ids):
    need(len(set(call_ids)) == len(call_ids), "tool call ids must be unique")


def check_breakpoints(body, messages):
    if '"prompt_cache_breakpoint":' in json.dumps(messages):
        need(re.match(r"gpt-(5\.[6-9]|6)", body["model"]), "this model takes no cache breakpoint")


def check_tool(name, schema):
    need(re.fullmatch("[A-Za-z0-9_-]{1,64}", name), "a tool's name does not match the pattern")
    if schema:
        need("properties" in schema, "an object schema needs properties")
        need(not {"anyOf", "oneOf", "allOf"} & schema.keys(), "no combinator at the top level")
        for each in schema["properties"].values():
            need(each.get("type") != "array" or "items" in each, "an array schema needs items")


def text_in(content):
    if isinstance(content, list):
        return "".join(block.get("text", "") for block in content)
    return content or ""


def words(text):
    return re.findall(r"\S+\s*|\s+", text)


def new_id(prefix=""):
    return prefix + uuid.uuid4().hex[:9]


class Format:
    stream_type = "text/event-stream"

    def __init__(self, path, body):
        self.path, self.body = path, body
        self.streams = body.get("stream", False)

    @property
    def prompt(self):
        parts = "system", "systemInstruction", "tools", "messages", "contents", "input"
        return json.dumps([self.body[p] for p in parts if p in self.body], ensure_ascii=False)

    def error(self, message, status=400, code=None):
        return {"error": {"message": message, "type": "invalid_request_error", "code": code}}

    def too_long(self, size, limit):
        return self.error(
            f"This model's maximum context length is {limit} tokens. However, your messages "
            f"resulted in {size} tokens. Please reduce the length of the messages.",
            code="context_length_exceeded",
        )

    def cannot_download(self, url):
        return self.error(f"Error while downloading {url}.", code="invalid_image_url")

    def sse(self, data):
        name = f"event: {data['type']}\n" if "type" in data else ""
        return f"{name}data: {json.dumps(data)}\n\n"


class ChatCompletions(Format):
    def check(self):
        body, messages = self.body, self.body["messages"]
        if re.match(r"gpt-5|o\d", body.get("model", "")):
            need("max_tokens" not in body, "use max_completion_tokens with this model")
            need(body.get("temperature", 1) == 1, "this model takes only the default temperature")
        talk = messages[messages[0]["role"] in ("system", "developer") :]
        check_order([(m["role"], self.ids(m)) for m in talk])
        for message in talk:
            need(message.get("content") or message.get("tool_calls"), "a message needs content")
            kinds = (
                {part["type"] for part in message["content"]}
                if isinstance(message.get("content"), list)
                else set()
            )
            need(message["role"] != "tool" or kinds <= {"text"}, "a tool message takes only text")
            need(
                "input_audio" not in kinds or re.search("audio|voxtral", body["model"]),
                "this model takes no audio",
            )
        check_unique([id_ for m in talk if m["role"] == "assistant" for id_ in self.ids(m)])
        check_breakpoints(body, messages)
        for tool in body.get("tools", ()):
            check_tool(tool["function"]["name"], tool["function"].get("parameters"))
        return text_in(messages[-1]["content"])

    def ids(self, message):
        if message["role"] == "tool":
            return [message["tool_call_id"]]
        return [call["id"] for call in message.get("tool_calls", [])]

    def calls(self, reply):
        return [
            {
                "index": index,
                "id": new_id(),
                "type": "function",
                "function": {"name": name, "arguments": a if isinstance(a, str) else json.dumps(a)},
            }
            for index, (name, a) in enumerate(reply.calls)
        ]

    def envelope(self, kind, choice, reply=None):
        reason = reply and (
            reply.finish
            or ("length" if reply.out_of_tokens else "tool_calls" if reply.calls else "stop")
        )
        data = {"id": "chat-1", "object": kind, "created": 1, "model": self.body.get("model", "m")}
        data["choices"] = [{"index": 0, "finish_reason": reason, **choice}]
        if reply and self.reports_usage():
            cached = {"prompt_tokens_details": {"cached_tokens": 4}}
            data["usage"] = {
                "prompt_tokens": 10,
                "completion_tokens": 3,
                "total_tokens": 13,
                **cached,
            }
        return data

    def reports_usage(self):
        return not self.streams or self.body.get("stream_options", {}).get("include_usage")

    def whole(self, reply):
        message = {"role": "assistant", "content": reply.text}
        if reply.calls:
            message["tool_calls"] = self.calls(reply)
        return self.envelope("chat.completion", {"message": message}, reply)

    def events(self, reply):
        deltas = [{"content": word} for word in words(reply.text)]
        for delta in deltas + [{"content": "", "tool_calls": [call]} for call in self.calls(reply)]:
            choice = {"delta": {"role": "assistant", **delta}}
            yield self.sse(self.envelope("chat.completion.chunk", choice))
        last = {"delta": {"role": "assistant", "content": ""}}
        yield self.sse(self.envelope("chat.completion.chunk", last, reply))
        yield "data: [DONE]\n\n"


class Mistral(ChatCompletions):
    def error(self, message, status=400, code=None):
        return {"object": "error", **super().error(message, status, code)["error"]}

    def too_long(self, size, limit):
        return self.error(
            f"Prompt contains {size} tokens and 0 draft tokens, too large for model with "
            f"{limit} maximum context length",
            code="3051",
        )

    def cannot_download(self, url):
        return self.error(f"File could not be fetched from url '{url}'", code="3310")

    def ids(self, message):
        ids = super().ids(message)
        need(all(re.fullmatch("[A-Za-z0-9]{9}", id_) for id_ in ids), "a call id has 9 characters")
        return ids

    def reports_usage(self):
        return True


class Ollama(Format):
    stream_type = "application/x-ndjson"

    def check(self):
        messages = self.body["messages"]
        talk = messages[messages[0]["role"] == "system" :]
        check_order(
            [
                (m["role"], [0] * len(m.get("tool_calls") or [0] * (m["role"] == "tool")))
                for m in talk
            ]
        )
        return messages[-1]["content"]

    def error(self, message, status=400, code=None):
        return {"error": message}

    def too_long(self, size, limit):
        return self.error("the input length exceeds the context length")

    def sse(self, data):
        return json.dumps(data) + "\n"

    def line(self, message, **more):
        message = {"role": "assistant", "content": "", **message}
        return self.sse({"model": self.body["model"], "message": message, "done": False, **more})

    def events(self, reply):
        for word in words(reply.text):
            yield self.line({"content": word})
        # A format's grammar leaves the model no way to write a call.
        for name, arguments in [] if self.body.get("format") else reply.calls:
            yield self.line({"tool_calls": [{"function": {"name": name, "arguments": arguments}}]})
        reason = "length" if reply.out_of_tokens else "stop"
        yield self.line({}, done=True, done_reason=reason, prompt_eval_count=10, eval_count=3)


class Anthropic(Format):
    def check(self):
        messages, steps = self.body["messages"], []
        need("max_tokens" in self.body, "max_tokens is required")
        need(json.dumps(self.body).count('"cache_control"') <= 4, "at most 4 cache markers")
        for at, message in enumerate(messages):
            need(message["content"], "a message needs content")
            blocks = message["content"] if isinstance(message["content"], list) else []
            for block in blocks:
                need(block["type"] != "text" or block["text"].strip(), "a text block needs text")
                if block["type"] == "thinking":
                    need(block["signature"] == self.signature(at), "the prompt before it changed")
                if block["type"] == "tool_result" and isinstance(block.get("content"), list):
                    kinds = {part["type"] for part in block["content"]}
                    need(kinds <= {"text", "image", "document"}, "not a block of a tool result")
            results = [block["tool_use_id"] for block in blocks if block["type"] == "tool_result"]
            calls = [block["id"] for block in blocks if block["type"] == "tool_use"]
            steps.append(("tool", results) if results else (message["role"], calls))
        check_unique([id_ for role, ids in steps if role == "assistant" for id_ in ids])
        check_order(steps[:-1] if self.is_paused else steps)  # a paused reply is sent back last
        return text_in(messages[-1]["content"])

    def error(self, message, status=400, code=None):
        return {"type": "error", "error": {"type": "invalid_request_error", "message": message}}

    def too_long(self, size, limit):
        return self.error(f"prompt is too long: {size} tokens > {limit} maximum")

    def cannot_download(self, url):
        return self.error("Unable to download the file. Please verify the URL and try again.")

    def signature(self, at):
        before = [text_in(self.body.get("system"))]
        before += [text_in(message["content"]) for message in self.body["messages"][:at]]
        return hashlib.sha256(json.dumps(before).encode()).hexdigest()

    def whole(self, reply):
        signed = {"thinking": "Hmm.", "signature": self.signature(len(self.body["messages"]))}
        blocks = [{"type": "thinking", **signed}] * reply.reasoning
        blocks += [{"type": "text", "text": reply.text}] * bool(reply.text)
        blocks += [
            {"type": "tool_use", "id": new_id("toolu_"), "name": name, "input": arguments}
            for name, arguments in reply.calls
        ]
        reason = "max_tokens" if reply.out_of_tokens else "tool_use" if reply.calls else "end_turn"
        return {
            "id": "msg_1",
            "type": "message",
            "role": "assistant",
            "model": self.body["model"],
            "content": blocks,
            "stop_reason": reply.finish or reason,
            "stop_sequence": None,
            "usage": {"input_tokens": 6, "cache_read_input_tokens": 4, "output_tokens": 3},
        }

    def events(self, reply):
        whole = self.whole(reply)
        opening = {**whole, "content": [], "stop_reason": None}
        yield self.sse({"type": "message_start", "message": opening})
        for index, block in enumerate(whole["content"]):
            if block["type"] == "text":
                empty = {"text": ""}
                deltas = [{"type": "text_delta", "text": word} for word in words(block["text"])]
            elif block["type"] == "thinking":
                empty = {"thinking": "", "signature": ""}
                deltas = [{"type": f"{key}_delta", key: block[key]} for key in empty]
            else:
                empty = {"input": {}}
                deltas = [{"type": "input_json_delta", "partial_json": json.dumps(block["input"])}]
            yield self.sse(
                {"type": "content_block_start", "index": index, "content_block": block | empty}
            )
            for delta in deltas:
                yield self.sse({"type": "content_block_delta", "index": index, "delta": delta})
            yield self.sse({"type": "content_block_stop", "index": index})
        ending = {"stop_reason": whole["stop_reason"], "stop_sequence": None}
        yield self.sse({"type": "message_delta", "delta": ending, "usage": whole["usage"]})
        yield self.sse({"type": "message_stop"})


class Gemini(Format):
    NO_SIGNATURE = "skip_thought_signature_validator"  # for a call that another model made
    SIGNATURE = base64.b64encode(b"signed-thought").decode()

    def __init__(self, path, body):
        super().__init__(path, body)
        self.streams = "streamGenerateContent" in path

    def check(self):
        steps = []
        contents = self.body["contents"]
        asked = [c["role"] == "user" and bool(text_in(c.get("parts"))) for c in contents]
        for at, content in enumerate(contents):
            need(content.get("parts"), "a message needs parts")
            calls = [part for part in content["parts"] if "functionCall" in part]
            results = [
                p["functionResponse"]["name"] for p in content["parts"] if "functionResponse" in p
            ]
            need(
                not calls
                or calls[0].get("thoughtSignature") in (self.SIGNATURE, self.NO_SIGNATURE)
                or any(asked[at:]),  # only the running turn's are checked
                "signature is missing",
            )
            role = "assistant" if content["role"] == "model" else "user"
            steps.append(
                ("tool", results) if results else (role, [c["functionCall"]["name"] for c in calls])
            )
        check_order(steps)
        wants_json = self.body.get("generationConfig", {}).get("responseMimeType")
        need(
            not (wants_json and self.body.get("tools") and "gemini-2" in self.path),
            "function calling cannot be combined with a JSON mime type",
        )
        return text_in(self.body["contents"][-1]["parts"])

    def error(self, message, status=400, code=None):
        name = "INVALID_ARGUMENT" if status == 400 else "UNKNOWN"
        return {"error": {"code": status, "message": message, "status": name}}

    def too_long(self, size, limit):
        return self.error(
            f"The input token count ({size}) exceeds the maximum number of tokens allowed "
            f"({limit})."
        )

    def envelope(self, parts, reply=None):
        data = {
            "candidates": [{"content": {"role": "model", "parts": parts}}],
            "modelVersion": "gemini",
        }
        if reply:
            data["candidates"][0]["finishReason"] = reply.finish or (
                "MAX_TOKENS" if reply.out_of_tokens else "STOP"
            )
            data["usageMetadata"] = {
                "promptTokenCount": 10,
                "candidatesTokenCount": 3,
                "totalTokenCount": 13,
            }
        return data

    def calls(self, reply):
        parts = [
            {"functionCall": {"name": name, "args": arguments}} for name, arguments in reply.calls
        ]
        return [part | {"thoughtSignature": self.SIGNATURE} for part in parts[:1]] + parts[1:]

    def whole(self, reply):
        return self.envelope([{"text": reply.text}] * bool(reply.text) + self.calls(reply), reply)

    def events(self, reply):
        for word in words(reply.text):
            yield self.sse(self.envelope([{"text": word}]))
        yield self.sse(self.envelope(self.calls(reply) or [{"text": ""}], reply))


class Responses(Format):
    def too_long(self, size, limit):
        return self.error(
            "Your input exceeds the context window of this model. Please adjust your input and "
            "try again.",
            code="context_length_exceeded",
        )

    def check(self):
        for key in (
            "stop",
            "seed",
            "presence_penalty",
            "frequency_penalty",
            "max_tokens",
            "response_format",
        ):
            need(key not in self.body, f"unknown parameter {key}")
        steps, reasoned = [], set()
        for item in self.body["input"]:
            kind, (_, _, thought) = item.get("type"), item.get("id", "").partition("-after-")
            need(not thought or thought in reasoned, "an item came without its reasoning item")
            if kind == "reasoning":
                reasoned.add(item["id"])
            elif kind == "function_call_output":
                steps.append(("tool", [item["call_id"]]))
            elif kind == "function_call" and steps and steps[-1][0] == "assistant":
                steps[-1][1].append(item["call_id"])
            elif kind == "function_call":
                steps.append(("assistant", [item["call_id"]]))
            elif steps or item["role"] not in ("system", "developer"):
                steps.append((item["role"], []))
        check_order(steps)
        check_unique([id_ for role, ids in steps if role == "assistant" for id_ in ids])
        check_breakpoints(self.body, self.body["input"])
        return text_in(self.body["input"][-1].get("content"))

    def whole(self, reply):
        thought = new_id("rs_")
        link = f"-after-{thought}" * reply.reasoning
        items = [{"type": "reasoning", "id": thought, "summary": []}] * reply.reasoning
        if reply.text:
            content = [{"type": "output_text", "text": reply.text, "annotations": []}]
            items.append(
                {
                    "type": "message",
                    "id": new_id("msg_") + link,
                    "role": "assistant",
                    "status": "completed",
                    "content": content,
                }
            )
        for name, arguments in reply.calls:
            ids = {"id": new_id("fc_") + link, "call_id": new_id("call_")}
            items.append(
                {"type": "function_call", "name": name, "arguments": json.dumps(arguments), **ids}
            )
        usage = {"input_tokens": 10, "output_tokens": 3, "total_tokens": 13}
        usage |= {
            "input_tokens_details": {"cached_tokens": 4},
            "output_tokens_details": {"reasoning_tokens": 0},
        }
        return {
            "id": new_id("resp_"),
            "object": "response",
            "created_at": 1,
            "model": self.body["model"],
            "parallel_tool_calls": True,
            "tool_choice": "auto",
            "tools": [],
            "usage": usage,
            "status": "incomplete" if reply.out_of_tokens else "completed",
            "output": items,
        }

    def events(self, reply):
        whole = self.whole(reply)
        yield self.sse(
            {
                "type": "response.created",
                "response": {**whole, "output": [], "status": "in_progress", "usage": None},
            }
        )
        for index, item in enumerate(whole["output"]):
            at = {"output_index": index, "item_id": item["id"]}
            empty = {key: type(item[key])() for key in ("content", "arguments") if key in item}
            yield self.sse({"type": "response.output_item.added", "item": item | empty, **at})
            if item["type"] == "message":
                for word in words(reply.text):
                    yield self.sse(
                        {
                            "type": "response.output_text.delta",
                            "delta": word,
                            "content_index": 0,
                            **at,
                        }
                    )
            elif item["type"] == "function_call":
                yield self.sse(
                    {
                        "type": "response.function_call_arguments.delta",
                        "delta": item["arguments"],
                        **at,
                    }
                )
            yield self.sse({"type": "response.output_item.done", "item": item, **at})
        yield self.sse({"type": f"response.{whole['status']}", "response": whole})
