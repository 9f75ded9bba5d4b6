"""Implements the Chat Completions API."""

from middleware.apis.base import Api
from middleware.apis.chat.decode import decode
from middleware.apis.chat.encode import encoder_for
from middleware.apis.chat.sse import error_body, stream_error

CHAT = Api("chat", "/v1/chat/completions", decode, encoder_for, error_body, stream_error)
