"""The engines' wordings for a prompt that does not fit, and the words that agents need instead."""

import orjson
import pytest

from backends import errors
from middleware.apis import APIS
from middleware.errors import ContextFull

LIMIT = "This model's maximum context length is 4096 tokens"
ON_SERVER = f"{LIMIT} on this server."
TOO_LONG = "Input length (5000 tokens) exceeds the maximum allowed length (4096 tokens)."
TOTAL = "You requested a total of 5100 tokens: 5000 tokens from the input messages and 100 tokens for the completion."
MULTIMODAL = "Multimodal prompt is too long after expanding multimodal tokens."
# Each is about a prompt of 5,000 tokens and a context of 4,096.
WORDINGS = {
    "vLLM 0.35": f"{LIMIT}. However, your prompt contains 5000 input tokens, which exceeds this limit even without",
    "vLLM 0.35, at least": f"{LIMIT}. However, your prompt contains at least 5000 input tokens, which exceeds",
    "vLLM 0.35, output limit": "Input length (5000) exceeds model's maximum context length (4096).",
    "vLLM, with images": "The decoder prompt (length 5000) is longer than the maximum model length of 4096. Make sure",
    "vLLM 0.12": f"{LIMIT}. However, your request has 5000 input tokens. Please reduce the length of the input",
    "SGLang 1.0": f"{TOO_LONG} {ON_SERVER} Use a shorter input or enable --allow-auto-truncate.",
    "SGLang 1.0, with images": f"{MULTIMODAL} {TOO_LONG} {ON_SERVER} Use a shorter input.",
    "SGLang 1.0, total": f"Requested token count exceeds the model's maximum context length. {ON_SERVER} {TOTAL}",
    "SGLang 0.5": "The input (5000 tokens) is longer than the model's context length (4096 tokens).",
    "SGLang 0.5, scheduler": f"{TOO_LONG} Use a shorter input or enable --allow-auto-truncate.",
    "SGLang 0.5, total": f"Requested token count exceeds the model's maximum context length of 4096 tokens. {TOTAL}",
    "SGLang 0.5, with images": f"{MULTIMODAL} After expanding len(req.origin_input_ids_unpadded)=30 => 5000 >= 4096.",
}


def refusal(message, status=400):
    return errors.from_reply(status, orjson.dumps({"error": {"message": message, "code": status}}))


@pytest.mark.parametrize("message", WORDINGS.values(), ids=WORDINGS)
def test_each_wording_gives_both_sizes_as_a_status_and_in_a_stream(message):
    for error in (refusal(message), errors.from_chunk({"error": {"message": message, "code": 400}})):
        assert isinstance(error, ContextFull) and error.sizes == (5000, 4096)


@pytest.mark.parametrize(
    "message",
    [
        f"{LIMIT}. However, your prompt contains 900000 characters (more than 524288 characters, which is the upper "
        "bound for 4096 input tokens). Please reduce the length of the input prompt.",
        "The decoder prompt (length 4096) plus the number of requested output tokens (at least 1) is longer than the "
        "maximum model length of 4096.",
    ],
)
def test_a_prompt_that_was_not_counted_or_just_fills_the_context_is_reported_as_over_it(message):
    assert refusal(message).sizes == (4097, 4096)


@pytest.mark.parametrize(
    "message",
    [
        "max_tokens=9000 cannot be greater than max_model_len=4096. Please request fewer output tokens.",
        "max_completion_tokens is too large: 9000.This model supports at most 4096 completion tokens.",
        "temperature must be non-negative",
    ],
)
def test_other_refusals_do_not_make_an_agent_shorten_its_history(message):
    assert not isinstance(refusal(message), ContextFull)


def test_each_api_uses_the_words_that_its_agents_know():
    error = refusal(message := WORDINGS["SGLang 0.5"])
    told = {name: api.error_body(error)["error"] for name, api in APIS.items()}
    assert told["messages"]["message"] == "prompt is too long: 5000 tokens > 4096 maximum"
    assert told["messages"]["type"] == told["responses"]["type"] == "invalid_request_error"
    assert told["responses"]["code"] == "context_length_exceeded"
    assert told["chat"]["message"] == message
