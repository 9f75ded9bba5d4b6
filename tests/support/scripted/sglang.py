"""SGLang 1.0's dialect."""

import json
import re
import secrets
import time

from .constraints import forced_tool, instance, unconstrained
from .exchange import Exchange, is_ids
from .generation import SglangGeneration
from .model import Refusal
from .parsers import CLOSER, Hermes, Parsed, Think

VERSION = "1.0.1"
SWITCHES = ("thinking", "enable_thinking")


class Sglang(Exchange):
    headers_wait = True

    @staticmethod
    def needs_key(path):
        return not path.startswith(("/health", "/ready"))

    @staticmethod
    def error(refusal):
        fields = {"message": str(refusal), "type": refusal.kind, "param": None, "code": refusal.status}
        return {"object": "error", **fields}

    @staticmethod
    def invalid(name, message):
        where = 'File "/opt/sglang/srt/entrypoints/http_server.py", line 1'
        return Refusal(f"1 validation error:\n  {message}\n\n  {where}", kind="Bad Request")

    def error_events(self, refusal):
        kind = "BAD_REQUEST" if refusal.status == 400 else "INTERNAL_SERVER_ERROR"
        events = [json.dumps({"error": {**self.error(refusal), "type": kind}})]
        if self.options.get("include_usage"):
            usage = self.usage(self.generations)
            if self.bad_schema:
                usage |= {"prompt_tokens": 1, "total_tokens": 2, "completion_tokens": 1}
            events.append(self.envelope([], usage=usage))
        return events

    def route(self, method, path):
        engine, body, context = self.engine, self.body, self.engine.context or 131_072
        info = {"model_path": engine.name, "served_model_name": engine.name, "is_generation": True}
        info["reasoning_parser"] = "qwen3" if engine.reasoning_parser else None
        info["tool_call_parser"] = "qwen" if engine.tool_parser else None
        match method, path:
            case "GET", "/health" | "/ready":
                return ""
            case "GET", "/health_generate":
                if engine.fail_after and not engine.fail_after[0]:
                    raise Refusal("The engine generates nothing.", 503)
                return ""
            case "GET", "/model_info":
                return info
            case "GET", "/server_info":
                return {**info, "context_length": context, "version": VERSION}
            case "GET", "/v1/models":
                card = {
                    "id": engine.name,
                    "object": "model",
                    "created": int(time.time()),
                    "owned_by": "sglang",
                }
                card |= {"root": engine.name, "parent": None, "max_model_len": context}
                return {"object": "list", "data": [card]}
            case "POST", "/abort_request":
                for generation in engine.generations:
                    rid, single = generation.body.get("rid") or "", (generation.body.get("n") or 1) == 1
                    if not generation.done and single and body.get("rid") and rid.startswith(body["rid"]):
                        generation.finish, generation.aborted = "abort", True
                return ""
            case "POST", "/tokenize" | "/v1/tokenize":
                return {**self.tokenize(), "max_model_len": max(context, 8192)}
            case "POST", "/detokenize" | "/v1/detokenize":
                tokens, skip = body.get("tokens"), body.get("skip_special_tokens", True)
                if is_ids(tokens):
                    return {"text": self.tokenizer.decode(tokens, skip)}
                if not (isinstance(tokens, list) and all(map(is_ids, tokens))):
                    raise self.invalid("tokens", "tokens must be a list of ids, or a list of such lists")
                return {"text": [self.tokenizer.decode(ids, skip) for ids in tokens]}
        return None

    def tokenize(self):
        body = self.body
        if isinstance(body.get("prompt"), list):
            lists = [self.text_ids(prompt) for prompt in body["prompt"]]
            return {"tokens": lists, "count": [len(ids) for ids in lists]}
        if body.get("continue_final_message") and body.get("add_generation_prompt") is False:
            raise Refusal("add_generation_prompt=false cannot be used with continue_final_message")
        prompted = body.get("add_generation_prompt")
        ids = self.render(prompted) if "messages" in body else self.text_ids(body.get("prompt"))
        return {"tokens": ids, "count": len(ids)}

    def honoured(self):
        body = {key: value for key, value in self.body.items() if key != "structured_outputs"}
        if (tool := forced_tool(body)) and not self.engine.tool_parser:
            call = {"name": tool["name"], "parameters": instance(tool.get("parameters") or {}, 5)}
            return {**unconstrained(body), "json_schema": {"const": [call]}}
        return body

    def variables(self):
        body, reasoning = self.body, self.body.get("reasoning") or {}
        implied = {}
        if effort := body.get("reasoning_effort") or reasoning.get("effort"):
            implied = {"reasoning_effort": effort, **dict.fromkeys(SWITCHES, effort != "none")}
        if reasoning.get("enabled") is not None:
            implied |= dict.fromkeys(SWITCHES, reasoning["enabled"])
        return {**implied, **(body.get("chat_template_kwargs") or {})}

    def prefix(self):
        """The content of the message that is being continued, if one is."""
        last = self.messages()[-1]
        continued = self.body.get("continue_final_message") and last.get("role") == "assistant"
        return last["content"] if continued and isinstance(last.get("content"), str) else None

    def render(self, prompted=None):
        messages, prefix = self.messages(), self.prefix()
        for message in messages:
            if (alias := message.pop("reasoning", None)) and message.get("reasoning_content") is None:
                message["reasoning_content"] = alias
        last = messages[-1]
        if prefix is not None:
            messages.pop()
        elif last.get("role") == "assistant" and prompted is None and not last.get("reasoning_content"):
            messages[-1] = {"role": "user", "content": last.get("content")}
        tools = None if self.body.get("tool_choice") == "none" else self.body.get("tools")
        text = self.model.render(messages, tools, prompted is not False, variables=self.variables())
        return self.tokenizer.encode(text, control=True) + self.tokenizer.encode(prefix or "")

    def read_prompt(self):
        body = self.body
        if not self.chat:
            if body.get("max_tokens", 16) is None:
                raise self.invalid("max_tokens", "max_tokens must be an integer")
            return body["prompt"] if is_ids(body.get("prompt")) else self.text_ids(body.get("prompt"))
        self.messages()
        return (self.engine.ids_on_chat and body.get("input_ids")) or self.render()

    def switched_off(self):
        """The engine believes the request's switches and the template, and never looks at the ids."""
        values = {**self.model.defaults, **self.variables()}
        return any(
            values.get(name) is False and re.search(rf"(?<![.'\"])\b{name}\b", self.model.template) for name in SWITCHES
        )

    def begin(self, headers):
        body, engine = self.body, self.engine
        self.ids = engine.ids and body.get("return_token_ids")
        if self.ids and self.chat and self.stream:
            raise Refusal("return_token_ids is not supported with streaming on chat", kind="BadRequest")
        self.id, self.model_name = body.get("rid") or secrets.token_hex(16), body.get("model", "default")
        self.prompt_ids = self.read_prompt()
        self.extension = [
            side
            for side in ("input", "output")
            if body.get(f"return_{side}_ids_in_sglext") or headers.get(f"x-sglext-return-{side}-ids") == "1"
        ] * bool(engine.ids and self.chat)
        self.field = engine.reasoning_field or "reasoning_content"
        self.running = engine.counts and self.options.get("continuous_usage_stats")
        self.thinking = self.chat and engine.reasoning_parser and not self.switched_off()
        self.splits = self.chat and engine.reasoning_parser and body.get("separate_reasoning", True)
        tools = self.chat and body.get("tools") and body.get("tool_choice") != "none"
        channels = self.chat and {"<|channel|>", "<|channel>"} & set(self.tokenizer.ids)
        self.start(
            SglangGeneration,
            gate=self.tokenizer.script(CLOSER) if self.thinking else [],
            skip_special=body.get("skip_special_tokens", True) and not (tools or channels),
            keep_stop=body.get("no_stop_trim"),
        )
        inside = self.thinking and CLOSER not in (self.prefix() or "")
        self.parsers = [Think(inside) if self.splits else None for _ in self.generations]
        self.tools = [Hermes() if tools and engine.tool_parser else None for _ in self.generations]

    def usage(self, generations):
        counted, closer = 0, self.tokenizer.ids.get(CLOSER)
        for tokens in (g.tokens for g in generations if self.thinking):
            counted += tokens.index(closer) + 1 if closer in tokens else len(tokens)
        details = {"reasoning_tokens": counted, "completion_tokens_details": {"reasoning_tokens": counted}}
        return {**self.counts(generations), "prompt_tokens_details": None, **details}

    def entries(self, ids):
        pieces = (self.tokenizer.piece(token) for token in ids)
        return [{"token": p.decode(errors="replace"), "bytes": list(p), "logprob": -0.5} for p in pieces]

    def read(self, generation, step):
        parser, tools = self.parsers[generation.index], self.tools[generation.index]
        parsed = parser.feed(step, generation.finish) if parser else Parsed(content=step.text)
        return tools.feed(parsed, generation.finish) if tools else parsed

    def ending(self, generation):
        tools = self.tools[generation.index]
        if tools and tools.count and generation.finish == "stop":
            return {
                "finish_reason": "tool_calls",
                "matched_stop": generation.matched if self.stream else None,
            }
        return {"finish_reason": generation.finish, "matched_stop": generation.matched}

    def chunk(self, generation, delta, logprobs=None, **more):
        choice = {"index": generation.index, "delta": delta, "logprobs": logprobs}
        return self.envelope([{**choice, "finish_reason": None, "matched_stop": None}], **more)

    def text_choice(self, generation, step):
        choice = {"index": generation.index, "text": step.text}
        choice |= {"logprobs": self.logprobs_of(self.entries(step.ids)), **self.ending(generation)}
        choice |= {"token_ids": step.ids} if self.ids else {}
        return choice | ({"prompt_token_ids": self.prompt_ids} if self.ids and step.first else {})

    def chunks(self, generation, step):
        usage = {"usage": self.usage([generation])} if self.running else {}
        if not self.chat:
            yield self.envelope([self.text_choice(generation, step)], usage=usage.get("usage"))
            return
        if step.first:
            yield self.chunk(generation, {self.field: None, "role": "assistant", "content": ""})
        parsed, logprobs = self.read(generation, step), self.logprobs_of(self.entries(step.ids))
        if parsed.reasoning:
            yield self.chunk(generation, {self.field: parsed.reasoning}, logprobs, **usage)
            logprobs = None
        if self.tools[generation.index]:
            blank = {"role": None, "content": None, self.field: None}
            deltas = [{"content": parsed.content}] if parsed.content else []
            for delta in deltas + [{"tool_calls": [tool_call(call)]} for call in parsed.calls]:
                yield self.chunk(generation, blank | delta, usage=usage.get("usage"))
        elif parsed.content:
            yield self.chunk(generation, {self.field: None, "content": parsed.content}, logprobs, **usage)
            logprobs = None
        if logprobs and (self.engine.reasoning_parser or self.engine.tool_parser):
            yield self.chunk(generation, {self.field: None}, logprobs, **usage)

    def sglext(self):
        ids = {"input": self.prompt_ids, "output": [generation.tokens for generation in self.generations]}
        return {"sglext": {f"{side}_ids": ids[side] for side in self.extension}} if self.extension else {}

    def closing(self):
        for generation in self.generations if self.chat else ():
            chunk = self.chunk(generation, {self.field: None})
            chunk["choices"][0] |= self.ending(generation)
            yield chunk
        if self.extension:
            yield self.envelope([], usage=None, **self.sglext())
        if self.options.get("include_usage"):
            usage = self.usage(self.generations)
            if not self.chat:
                del usage["prompt_tokens_details"]
            yield self.envelope([], usage=usage)

    def chat_choice(self, generation, step):
        parsed = self.read(generation, step)
        message = {"role": "assistant", "content": parsed.content, self.field: parsed.reasoning or None}
        if calls := parsed.whole_calls():
            message |= {"content": parsed.content.strip(), "tool_calls": [tool_call(call) for call in calls]}
        choice = {"index": generation.index, "message": message}
        choice |= {"logprobs": self.logprobs_of(self.entries(step.ids)), **self.ending(generation)}
        return choice | ({"prompt_token_ids": self.prompt_ids, "response_token_ids": step.ids} if self.ids else {})

    def whole(self):
        choose = self.chat_choice if self.chat else self.text_choice
        choices = [choose(generation, generation.step()) for generation in self.generations]
        versions = [{"version": "default", "start": 0, "end": len(self.generations[0].tokens)}]
        metadata = {"weight_version": "default", "weight_versions": versions}
        return self.envelope(choices, usage=self.usage(self.generations), metadata=metadata, **self.sglext())


def tool_call(call):
    name = f"call_{secrets.token_hex(12)}" if call.name else None
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": name, "index": call.index, "type": "function", "function": function}
