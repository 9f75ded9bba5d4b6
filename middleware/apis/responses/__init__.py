"""Implements OpenAI's Responses API."""

from middleware.apis.base import Api
from middleware.apis.responses.decode import conversation_ids, decode, engine_only
from middleware.apis.responses.encode import encoder_for
from middleware.apis.responses.errors import error_body, stream_error

RESPONSES = Api(
    "responses",
    "/v1/responses",
    decode,
    encoder_for,
    error_body,
    stream_error,
    seals_thinking=True,
    conversation_ids=conversation_ids,
    engine_only=engine_only,
    statuses={429: 503},  # Codex tries again after a 503, but takes a 429 for the end of its quota
)
