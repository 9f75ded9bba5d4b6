"""The scripted engine says what the real ones were recorded saying, and fails as they do."""

import asyncio
import json
import re

import aiohttp
import pytest
from aiohttp import web

from tests.support import captures
from tests.support.scripted import Engine, Model, Tokenizer, thinker

CHAT = "/v1/chat/completions"
SUM = "What is 2 + 3?"
SCHEMA = {"type": "json_schema", "json_schema": {"schema": {"properties": {"answer": {"type": "integer"}}}}}
both = pytest.mark.parametrize("dialect", ["vllm", "sglang"])


class RecordedTokenizer(Tokenizer):
    """The real model's pieces and ids: the longest known piece wins within each word."""

    def ordinary(self, text):
        known, ids = {piece: token for token, piece in captures.PIECES.items() if token > 6}, []
        for word in re.findall(r" ?[^\W\d_]+|\d| ?(?:[^\s\w]|_)+|\s+(?!\S)|\s", text):
            data = word.encode()
            while data:
                size = next((n for n in range(len(data), 0, -1) if data[:n] in known), 1)
                ids.append(known.get(data[:size], 0))
                data = data[size:]
        return ids

    def piece(self, token, skip_special=False):
        return super().piece(token, skip_special) if token in self.names else captures.PIECES[token]


def events(text):
    parts = [part.removeprefix("data: ") for part in text.split("\n\n") if part]
    return [part if part == "[DONE]" else json.loads(part) for part in parts]


def comparable(value, key=None):
    """Keeps the order of keys. Blanks what differs between runs, and the wording of errors."""
    if key in ("id", "created", "system_fingerprint", "logprob", "message") and not isinstance(value, dict):
        return value is not None
    if key in ("root", "permission"):
        return None
    if isinstance(value, dict):
        return [(name, comparable(part, name)) for name, part in value.items()]
    return [comparable(part) for part in value] if isinstance(value, list) else value


def recorded_outputs(record):
    outputs = {}
    for event in events(record["response"]):
        if event != "[DONE]":
            outputs |= dict(enumerate(event.get("sglext", {}).get("output_ids", ())))
            for choice in event["choices"]:
                ids = choice.get("token_ids") or choice.get("response_token_ids") or []
                outputs.setdefault(choice["index"], []).extend(ids)
    return ["\0".join(captures.decode([token]) for token in outputs[n]) for n in sorted(outputs)]


def engine_for(dialect, record):
    flags, case = record["server_flags"], record["case"]
    special = ("<|endoftext|>", "<|im_start|>", "<|im_end|>")
    special += ("<think>", "</think>") * (record["model_variant"] == "special")
    model = Model(tokenizer=RecordedTokenizer(special=special))
    if re.search("n2|continue_in_answer|schema_preopened", case):  # sampled, or a slip of the real model
        model.reply = recorded_outputs(record)
    return Engine(
        dialect,
        model,
        reasoning_parser="--reasoning-parser" in flags,
        tool_parser="--tool-call-parser" in flags,
        step=[1] + [4] * 99 if "--stream-interval" in flags else 1,
        context=512,
    )


# Not imitated: the Rust front ends, most of /model_info, and how SGLang cuts up tool arguments (the
# real model also garbled the required ones). Failures in mid-stream have their own tests.
NOT_REPLAYED = re.compile(
    r"\w+ rust__|.*midstream|sglang .*(model_info|tool_required|tool_auto_stream)",
)
REPLAYED = [
    (dialect, case)
    for dialect in ("vllm", "sglang")
    for case in captures.load(dialect)
    if not NOT_REPLAYED.match(f"{dialect} {case}")
]


async def send(engine, path, body, method="POST", **more):
    data = body if body is None or isinstance(body, str) else json.dumps(body)
    async with (
        aiohttp.ClientSession() as session,
        session.request(method, engine.url + path, data=data, **more) as response,
    ):
        return response, await response.text()


async def replay(dialect, case):
    record = captures.load(dialect)[case]
    async with engine_for(dialect, record) as engine:
        response, text = await send(engine, record["path"], record["request"], record["method"])
    assert response.status == record["status"]
    assert not text or response.headers["Content-Type"] == record["content_type"]
    return events(text), events(record["response"])


@pytest.mark.parametrize(("dialect", "case"), REPLAYED)
async def test_agrees_with_the_capture(dialect, case):
    ours, theirs = await replay(dialect, case)
    if "n2" in case:  # choices interleave in no fixed order
        for found in (ours, theirs):
            found.sort(key=lambda event: [c["index"] for c in choices([event])])
    assert comparable(ours) == comparable(theirs)


def choices(found):
    return [choice for event in found if event != "[DONE]" for choice in event.get("choices", ())]


def joined(found, field="content"):
    return "".join(choice["delta"].get(field) or "" for choice in choices(found))


def calls(found):
    functions = [call["function"] for c in choices(found) for call in c["delta"].get("tool_calls", ())]
    return ["".join(function.get(key) or "" for function in functions) for key in ("name", "arguments")]


def asking(text=SUM, **more):
    return {"messages": [{"role": "user", "content": text}], "stream": True, **more}


async def chat(engine, text=SUM, **more):
    return events((await send(engine, CHAT, asking(text, **more)))[1])


def from_ids(ids):
    return {"input_ids": ids, "kv_transfer_params": {"prompt_token_ids": ids}}


async def until(condition):
    for _ in range(500):
        if condition():
            return True
        await asyncio.sleep(0.01)
    return False


@pytest.mark.parametrize("profile", ["parser", "tools"])
async def test_sglang_tool_calls_agree_once_joined(profile):
    ours, theirs = await replay("sglang", f"{profile}__chat_tool_auto_stream")
    assert (calls(ours), joined(ours)) == (calls(theirs), joined(theirs))
    assert comparable(ours[-4:]) == comparable(theirs[-4:])


async def test_a_killed_vllm_sends_an_error_event():
    record = captures.load("vllm")["plain__midstream_engine_killed_stream"]
    theirs = events(record["response"])
    async with engine_for("vllm", record) as engine:
        engine.fail_after = (len(theirs) - 3, "error")
        _, text = await send(engine, CHAT, record["request"])
    assert comparable(events(text)) == comparable(theirs)


async def test_an_abort_ends_an_sglang_stream_with_its_ids():
    record = captures.load("sglang")["plain__midstream_abort_stream"]
    async with engine_for("sglang", record) as engine:
        engine.fail_after = (6, "hang")
        reading = asyncio.create_task(send(engine, CHAT, record["request"]))
        assert await until(lambda: engine.generations and len(engine.generations[0].tokens) == 6)
        await send(engine, "/abort_request", {"rid": "to-abort"})
        _, text = await reading
    assert comparable(events(text)) == comparable(events(record["response"]))


@both
async def test_a_cut_breaks_the_connection(dialect):
    async with Engine(dialect, step=4, fail_after=(6, "cut")) as engine:
        with pytest.raises(aiohttp.ClientPayloadError):
            await chat(engine)
    assert len(engine.generations[0].tokens) == 6
    assert not engine.generations[0].aborted


@both
async def test_waits_for_a_slow_client_and_notices_it_leave(dialect):
    model = Model(reply=lambda prompt, body: ["x" * 20_000 + " "] * 2_000)
    async with Engine(dialect, model) as engine, aiohttp.ClientSession() as session:
        response = await session.post(engine.url + CHAT, json=asking())
        generation, seen = engine.generations[0], -1
        while seen != len(generation.tokens):
            seen = len(generation.tokens)
            await asyncio.sleep(0.05)
        assert not generation.done
        response.close()
        assert await until(lambda: generation.aborted and generation.done)


async def test_stops_with_a_hung_stream_and_starts_again():
    async with Engine("vllm", fail_after=(0, "hang"), keepalive=0.01) as engine:
        async with aiohttp.ClientSession() as session:
            response = await session.post(engine.url + CHAT, json=asking())
            assert await response.content.readline() == b": keep-alive\n"
            await engine.stop()
            with pytest.raises(aiohttp.ClientError):
                await response.read()
        await engine.start()
        assert (await send(engine, "/health", None, "GET"))[0].status == 200


@both
@pytest.mark.parametrize(
    "text", [SUM, "Say hello in Chinese.", "Which tag ends it?", "The weather?", "Think forever.", "Hi"]
)
async def test_continues_from_every_token(dialect, text):
    async with Engine(dialect) as engine:
        await chat(engine, text, max_tokens=45)
        first = engine.generations[0]
        for cut in range(1, len(first.tokens)):
            await chat(engine, text, max_tokens=45 - cut, **from_ids(first.prompt_ids + first.tokens[:cut]))
            decode, leg = engine.model.tokenizer.decode, engine.generations[-1]
            assert decode(first.tokens[:cut] + leg.tokens) == decode(first.tokens)
            assert leg.prompt.endswith("\ufffd") or leg.tokens == first.tokens[cut:]


@both
@pytest.mark.parametrize(("text", "answer"), [(SUM, "The answer is 5."), ("Think forever.", "I have thought enough.")])
async def test_answers_when_the_thinking_is_closed_early(dialect, text, answer):
    async with Engine(dialect) as engine:
        await chat(engine, text, max_tokens=5)
        first = engine.generations[0]
        ids = first.prompt_ids + first.tokens + engine.model.tokenizer.encode("\n</think>\n\n")
        assert joined(await chat(engine, text, **from_ids(ids))) == answer
        engine.ids_on_chat = False
        assert joined(await chat(engine, text, max_tokens=1, **from_ids(ids))) == "<think>"


@pytest.mark.parametrize(("dialect", "start"), [("vllm", "user\nSay hello"), ("sglang", " says")])
async def test_a_prompt_that_ends_inside_a_character(dialect, start):
    async with Engine(dialect) as engine:
        await chat(engine, "Say hello in Chinese.", max_tokens=5)
        first = engine.generations[0]
        assert joined(await chat(engine, **from_ids(first.prompt_ids + first.tokens))).startswith(start)


@both
async def test_a_schema_past_the_closer_with_a_parser(dialect):
    async with Engine(dialect, reasoning_parser=True) as engine:
        await chat(engine, stop_token_ids=[4])
        first = engine.generations[0]
        leg = {"response_format": SCHEMA, **from_ids(first.prompt_ids + first.tokens)}
        found = await chat(engine, **leg)
        if dialect == "sglang":
            assert joined(found, "reasoning_content") == "\n\nThe answer is 5."
            found = await chat(engine, **leg, reasoning_effort="none")
        assert joined(found) == '{"answer": 5}'


async def test_vllm_always_reads_harmony_from_a_header():
    names = ("<|start|>", "<|end|>", "<|message|>", "<|channel|>", "<|return|>", "<|call|>")
    opener, closer = "<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"
    template = "<|start|>user<|message|>{{ messages[0].content }}<|end|><|start|>assistant"
    model = Model(template, Tokenizer((), names), "<|return|>", thinker("Hm.", "Yes.", opener, closer, False))
    async with Engine("vllm", model, reasoning_parser="harmony", tool_parser=True) as engine:
        found = await chat(engine, return_token_ids=True)
        assert (joined(found, "reasoning"), joined(found), choices(found)[1]["delta"]) == ("Hm.", "Yes.", {})
        first = engine.generations[0]
        ids = first.prompt_ids + first.tokens[:4]
        assert joined(await chat(engine, **from_ids(ids)), "reasoning") == ""
        _, text = await send(engine, "/v1/completions", {"prompt": ids, "skip_special_tokens": False})
        assert json.loads(text)["choices"][0]["text"] == f".{closer}Yes."
        found = await chat(engine, response_format=SCHEMA)
        assert (joined(found, "reasoning"), joined(found)) == ("Hm.", '{"answer": 5}')
        model.reply = "<|channel|>commentary to=functions.look<|message|>{}<|call|>"
        assert calls(await chat(engine)) == ["look", "{}"]


@both
async def test_old_releases_ignore_ids_and_counts(dialect):
    options = {"include_usage": True, "continuous_usage_stats": True}
    async with Engine(dialect, ids=False, counts=False) as engine:
        found = await chat(engine, return_token_ids=True, return_output_ids_in_sglext=True, stream_options=options)
    assert not any(choice.get("token_ids") for choice in choices(found))
    assert not any("usage" in event or "sglext" in event for event in found[:-2])


@pytest.mark.parametrize(("dialect", "tokenize"), [("vllm", 200), ("sglang", 401)])
async def test_the_key_guards_what_the_engine_guards(dialect, tokenize):
    async with Engine(dialect, api_key="k") as engine:
        assert (await send(engine, CHAT, asking()))[0].status == 401
        assert (await send(engine, "/tokenize", {"prompt": "a"}))[0].status == tokenize
        assert (await send(engine, CHAT, asking(), headers={"Authorization": "Bearer k"}))[0].status == 200


async def test_a_test_can_replace_a_reply():
    async def busy(request, body):
        return web.Response(status=503) if body.get("stream") else None

    async with Engine("vllm", intercept=busy) as engine:
        assert (await send(engine, CHAT, asking()))[0].status == 503
        assert (await send(engine, CHAT, asking(stream=False)))[0].status == 200
    assert [request.body["stream"] for request in engine.requests] == [True, False]


@both
async def test_a_template_error_is_a_400(dialect):
    async with Engine(dialect, Model("{{ raise_exception('no users') }}")) as engine:
        response, text = await send(engine, CHAT, asking())
    assert (response.status, "no users" in text) == (400, True)


def test_an_unreachable_marker_comes_only_from_a_script():
    tokenizer = Tokenizer(unreachable={"[THINK]": 34})
    assert 34 not in tokenizer.encode("[THINK]")
    assert tokenizer.script("[THINK]") == [34]
    assert tokenizer.decode([34, 999]) == "[THINK]"
