"""Implements Anthropic's Messages API."""

from middleware.apis.base import Api
from middleware.apis.messages.decode import conversation_ids, decode, engine_only
from middleware.apis.messages.encode import encoder_for
from middleware.apis.messages.errors import error_body, stream_error

MESSAGES = Api(
    "messages",
    "/v1/messages",
    decode,
    encoder_for,
    error_body,
    stream_error,
    seals_thinking=True,
    conversation_ids=conversation_ids,
    engine_only=engine_only,
)
