"""Words a path that matches no route for the log. A path can hold a key or a prompt, so only known words are kept."""

_MAX_SEGMENTS = 8
# These are the words in the routes of the proxy, of the engines, and of the APIs that clients most often expect.
_WORDS = frozenset({
    "", "v1", "v2", "v1beta", "api", "openai", "anthropic", "deployments", "engines", "chat", "completion",
    "completions", "responses", "messages", "count_tokens", "input_tokens", "input_items", "cancel", "compact",
    "models", "model", "sessions", "streams", "conversations", "embeddings", "embed", "rerank", "score", "classify",
    "pooling", "tokenize", "detokenize", "generate", "invocations", "audio", "speech", "transcriptions", "translations",
    "images", "generations", "moderations", "files", "batches", "assistants", "threads", "realtime", "tags", "show",
    "props", "version", "health", "healthz", "ready", "readyz", "livez", "ping", "metrics", "docs", "openapi.json",
    "favicon.ico", "server_info", "model_info", "get_server_info", "get_model_info",
})  # fmt: skip


def loggable(path: str) -> str:
    """Returns the start of the path, with a `*` for each segment that is no known word."""
    segments = path.split("/", _MAX_SEGMENTS)
    return "/".join(segment if segment.lower() in _WORDS else "*" for segment in segments)
