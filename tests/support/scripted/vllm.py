"""vLLM 0.35's dialect."""

import codecs
import itertools
import secrets
import time

from .constraints import forced_tool
from .exchange import Exchange, is_ids
from .generation import VllmGeneration
from .model import Refusal, has_media
from .parsers import CLOSER, OPENER, Harmony, Hermes, Parsed, Think, TrimmingThink

VERSION = "0.35.0"
FINGERPRINT = f"vllm-{VERSION}-00000000"


def nulls(*names):
    return dict.fromkeys(names)


class Vllm(Exchange):
    headers_wait = False

    @staticmethod
    def needs_key(path):
        return path.startswith("/v1")

    @staticmethod
    def error(refusal):
        fields = {"message": str(refusal), "type": refusal.kind, "param": refusal.param}
        return {"error": {**fields, "code": refusal.status}}

    @staticmethod
    def invalid(name, message):
        return Refusal(message, param=name)

    def error_events(self, refusal):
        return [self.error(refusal)]

    def route(self, method, path):
        engine, context = self.engine, self.engine.context or 131_072
        match method, path:
            case "GET", "/health":
                return ""
            case "GET", "/version":
                return {"version": VERSION}
            case "GET", "/v1/models":
                card = {"id": engine.name, "object": "model", "created": int(time.time()), "owned_by": "vllm"}
                card |= {"root": engine.name, "parent": None, "max_model_len": context, "permission": []}
                return {"object": "list", "data": [card]}
            case "POST", "/tokenize":
                self.check_model()
                prompt = self.body.get("prompt")
                ids = self.render(("reasoning",)) if "messages" in self.body else self.text_ids(prompt)
                names = (self.tokenizer.decode([i]).replace(" ", "Ġ").replace("\n", "Ċ") for i in ids)
                names = list(names) if self.body.get("return_token_strs") else None
                return {"count": len(ids), "max_model_len": context, "tokens": ids, "token_strs": names}
            case "POST", "/detokenize":
                self.check_model()
                if not is_ids(self.body.get("tokens")):
                    raise Refusal("1 validation error: bad tokens", param="body.tokens", kind="Bad Request")
                return {"prompt": self.tokenizer.decode(self.body["tokens"])}
        return None

    def check_model(self):
        if (name := self.body.get("model")) and name != self.engine.name:
            raise Refusal(f"The model `{name}` does not exist.", 404, "model", "NotFoundError")

    def honoured(self):
        return {key: value for key, value in self.body.items() if key not in ("regex", "ebnf", "json_schema")}

    def variables(self):
        effort = self.body.get("reasoning_effort")
        implied = {"reasoning_effort": effort, "enable_thinking": effort != "none"} if effort else {}
        return {**implied, **(self.body.get("chat_template_kwargs") or {})}

    def render(self, history_fields):
        body, messages = self.body, self.messages()
        continued, prompted = body.get("continue_final_message"), body.get("add_generation_prompt", True)
        if continued and prompted:
            raise Refusal("continue_final_message and add_generation_prompt cannot both be true")
        for message in messages:
            given = {name: message.pop(name, None) for name in ("reasoning", "reasoning_content")}
            thought = next((given[name] for name in history_fields if given[name] is not None), None)
            if thought is not None and message.get("role") == "assistant":
                message.update(reasoning=thought, reasoning_content=thought)
        excluded = self.engine.excludes_tools and body.get("tool_choice") == "none"
        tools = self.variables().get("tools") or (None if excluded else body.get("tools"))
        text = self.model.render(messages, tools, prompted, continued, self.variables())
        return self.tokenizer.encode(text, control=True)

    def read_prompt(self):
        body = self.body
        if not self.chat:
            return body["prompt"] if is_ids(body.get("prompt")) else self.text_ids(body.get("prompt"))
        ids = (body.get("kv_transfer_params") or {}).get("prompt_token_ids")
        unused = has_media(self.messages()) or body.get("echo") or body.get("return_prompt_text")
        if ids and self.engine.ids_on_chat and not unused:
            return ids
        return self.render(("reasoning", "reasoning_content"))

    def past_thinking(self):
        opener, closer = self.tokenizer.ids.get(OPENER), self.tokenizer.ids.get(CLOSER)
        marks = (token for token in reversed(self.prompt_ids) if token in (opener, closer, *self.model.eos_ids))
        return next(marks, -1) == closer or self.variables().get("enable_thinking") is False

    def begin(self, headers):
        body, engine = self.body, self.engine
        self.check_model()
        if self.options and not self.stream:
            raise Refusal("stream_options needs stream=true", param="stream_options")
        self.harmony = self.chat and engine.reasoning_parser == "harmony"
        self.tools = self.chat and bool(body.get("tools")) and body.get("tool_choice") != "none"
        if self.tools and not (engine.tool_parser or self.harmony):
            raise Refusal("tool choice requires --enable-auto-tool-choice and --tool-call-parser")
        if self.harmony and body.get("reasoning_effort") == "none":
            raise Refusal("this model does not support reasoning_effort=none")
        name = headers.get("X-Request-Id") or body.get("request_id") or secrets.token_hex(8)
        self.id, self.model_name = f"{'chatcmpl' if self.chat else 'cmpl'}-{name}", engine.name
        self.prompt_ids = self.read_prompt()
        self.field = engine.reasoning_field or "reasoning"
        self.reasons = self.chat and bool(engine.reasoning_parser)
        self.parses = self.reasons or (self.chat and engine.tool_parser)
        self.hidden = self.parses and body.get("include_reasoning") is False
        self.prompt_echo = self.prompt_ids if engine.ids and body.get("return_token_ids") else None
        self.ids, self.logprobs = self.prompt_echo and not self.hidden, self.logprobs and not self.hidden
        self.running = engine.counts and all(map(self.options.get, ("include_usage", "continuous_usage_stats")))
        self.thinking = engine.reasoning_parser is True and not self.past_thinking()
        gate = "<|channel|>final<|message|>" if self.harmony else CLOSER * (self.thinking and not self.hidden)
        self.start(
            VllmGeneration,
            gate=self.tokenizer.script(gate),
            skip_special=body.get("skip_special_tokens", True) and not self.reasons,
            keep_stop=body.get("include_stop_str_in_output"),
        )
        self.readers = [Reader(self) for _ in self.generations]
        self.greeted = not self.chat

    def tokens(self, index, gate):
        if self.harmony and self.engine.tool_parser and (tool := forced_tool(self.body)):
            call = f"<|channel|>commentary to=functions.{tool['name']}<|message|>{{}}"
            return iter([*self.tokenizer.script(call), self.model.eos_ids[0]])
        return super().tokens(index, gate)

    def sizes(self):
        if interval := self.engine.intervals and self.body.get("stream_interval"):
            return itertools.chain([1], (max(size, interval) for size in super().sizes()))
        return super().sizes()

    def usage(self, generations, null=True):
        counted = sum(self.readers[g.index].reasoning_tokens for g in generations)
        details = {"reasoning_tokens": counted} if self.reasons else None
        return self.counts(generations) | ({"completion_tokens_details": details} if details or null else {})

    def ending(self, generation):
        called = self.readers[generation.index].called and generation.finish == "stop"
        named = isinstance(self.body.get("tool_choice"), dict)
        matched = None if generation.matched in self.model.eos_ids else generation.matched
        reason = "tool_calls" if called and not named else generation.finish
        return {"finish_reason": reason, "stop_reason": matched}

    def greetings(self):
        self.greeted = True
        for generation in self.generations:
            delta = {"role": "assistant", "content": ""}
            choice = {"index": generation.index, "delta": delta, **nulls("logprobs", "finish_reason")}
            usage = {"usage": self.usage([])} if self.running else {}
            yield self.envelope([choice], **usage, prompt_token_ids=self.prompt_echo, prompt_text=self.shown())

    def shown(self):
        return self.generations[0].prompt if self.body.get("return_prompt_text") else None

    def delta(self, parsed, reader):
        if not self.parses or (reader.passes_through and not parsed.reasoning):
            return {"content": parsed.content}
        delta = {"content": parsed.content or None} if parsed.content or parsed.calls else {}
        if parsed.reasoning and not self.hidden:
            delta[self.field] = parsed.reasoning
        elif self.hidden and delta:
            delta[self.field] = None
        if parsed.calls:
            delta["tool_calls"] = [
                {"id": call_id(), "type": "function", "index": call.index, "function": {"name": call.name}}
                if call.name
                else {"index": call.index, "function": {"arguments": call.arguments}}
                for call in parsed.calls
            ]
        return delta

    def chunks(self, generation, step):
        if not self.greeted:
            yield from self.greetings()
        reader, ending = self.readers[generation.index], generation.finish
        ids, logprobs = step.ids if self.ids else None, self.logprobs_of(reader.entries(step.ids))
        if self.chat:
            delta = self.delta(reader.read(step, ending), reader)
            if not (delta or ending or ids or logprobs):
                return
            choice = {"index": generation.index, "delta": delta, "logprobs": logprobs, "finish_reason": None}
            choice |= {**(self.ending(generation) if ending else {}), "token_ids": ids}
        else:
            choice = {"index": generation.index, "text": step.text, "logprobs": logprobs}
            choice |= self.ending(generation)
            choice |= {"prompt_token_ids": self.prompt_echo if step.first else None, "token_ids": ids}
        if ending or not self.chat:
            choice["weight_versions"] = None
        more = {"usage": self.usage([generation], null=self.chat)} if self.running else {}
        if ending and not self.options.get("include_usage"):
            more["system_fingerprint"] = FINGERPRINT
        yield self.envelope([choice], **more, kv_transfer_params=None)

    def closing(self):
        if self.options.get("include_usage"):
            usage = self.usage(self.generations, null=False)
            yield self.envelope([], usage=usage, system_fingerprint=FINGERPRINT)

    def message(self, parsed):
        calls = [
            {
                "id": call_id(),
                "type": "function",
                "function": {"name": call.name, "arguments": call.arguments},
            }
            for call in parsed.whole_calls()
        ]
        content = parsed.content
        if self.parses and not (content.strip() if calls else content):
            content = "" if calls and forced_tool(self.body) else None
        message = {"role": "assistant", "content": content, **nulls("refusal", "audio", "function_call")}
        message |= {"tool_calls": calls} if calls else {}
        return message | {self.field: None if self.hidden else parsed.reasoning or None}

    def whole(self):
        choices = []
        for generation, reader in zip(self.generations, self.readers, strict=True):
            step = generation.step()
            said = {"message": self.message(reader.read(step, True))} if self.chat else {"text": step.text}
            choice = {
                "index": generation.index,
                **said,
                "logprobs": self.logprobs_of(reader.entries(step.ids)),
            }
            choice |= {**self.ending(generation), "token_ids": step.ids if self.ids else None}
            choice |= {} if self.chat else {"prompt_logprobs": None, "prompt_token_ids": self.prompt_echo}
            choices.append(choice | nulls("routed_experts", "weight_versions"))
        more = {
            "service_tier": None,
            "system_fingerprint": FINGERPRINT,
            "usage": self.usage(self.generations),
        }
        if self.chat:
            more |= {
                "prompt_logprobs": None,
                "prompt_token_ids": self.prompt_echo,
                "prompt_text": self.shown(),
            }
        return self.envelope(choices, **more, **nulls("kv_transfer_params", "ec_transfer_params", "metrics"))


def call_id():
    return f"chatcmpl-tool-{secrets.token_hex(8)}"


class Reader:
    """The parsers, the native count and the logprob spellings of one choice."""

    def __init__(self, exchange):
        self.exchange, self.tokenizer = exchange, exchange.tokenizer
        self.reasoning_tokens, self.called, self.passes_through = 0, False, False
        self._counting, self._bytes, self._parser = exchange.thinking, b"", None
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._tools = Hermes() if exchange.tools and not exchange.harmony else None
        if exchange.harmony:
            self._parser = Harmony(self.tokenizer, exchange.engine.tool_parser)
        elif exchange.reasons:  # a whole reply is split by its text, so a spelled closer fools it
            think = TrimmingThink if exchange.engine.trims_thinking else Think
            self._parser = think(exchange.thinking, self.tokenizer if exchange.stream else None)

    def read(self, step, final):
        exchange = self.exchange
        if exchange.reasons and not (exchange.harmony or exchange.engine.tool_parser):
            self.passes_through = not self._parser.thinking
        parsed = self._parser.feed(step, final) if self._parser else Parsed(content=step.text)
        if exchange.thinking and not exchange.stream:
            parsed.content = parsed.content.replace(CLOSER, "")
        if self._tools:
            self._tools.feed(parsed, final)
        self.called |= bool(parsed.calls)
        if exchange.harmony:
            self.reasoning_tokens = self._parser.reasoning_tokens
        for token in step.ids if self._counting else ():
            name = self.tokenizer.names.get(token)
            self._counting &= name != CLOSER
            self._decoder.decode(self.tokenizer.piece(token))
            missed = exchange.stream and self._decoder.getstate()[0]  # a stream skips partial characters
            self.reasoning_tokens += self._counting and name != OPENER and not missed
        return parsed

    def entries(self, ids):
        entries = []
        for token in ids if self.exchange.logprobs else ():
            self._bytes += self.tokenizer.piece(token)
            text = self._bytes.decode(errors="replace")
            text, self._bytes = ("", self._bytes) if text.endswith("\ufffd") else (text, b"")
            name = f"token_id:{token}" if self.exchange.body.get("return_tokens_as_token_ids") else text
            entries.append({"token": name, "logprob": -0.5, "bytes": list(text.encode())})
        return entries
