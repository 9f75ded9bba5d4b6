"""Lists the routes that are treated specially: those that need no key, that read what is stored, or are relayed."""

OPEN = ("/health", "/ready", "/metrics")
STREAM = "/v1/streams/{id}"
RESPONSE = "/v1/responses/{id}"
READERS = (STREAM, RESPONSE, f"{RESPONSE}/cancel", f"{RESPONSE}/input_items")  # these only read or end a generation

# These routes are the engines' own. Each key is the name by which an operator can turn them off, and each route is a
# method and a path. Those that the proxy does not serve itself are relayed.
RELAYED: dict[str, tuple[tuple[str, str], ...]] = {
    "models": (("GET", "/v1/models"),),
    "completions": (("POST", "/v1/completions"),),
    "embeddings": (("POST", "/v1/embeddings"),),
    "rerank": (("POST", "/v1/rerank"),),
    "score": (("POST", "/v1/score"),),
    "tokenize": (("POST", "/tokenize"),),
    "detokenize": (("POST", "/detokenize"),),
    "responses": (("POST", "/v1/responses"),),
    "messages": (("POST", "/v1/messages"), ("POST", "/v1/messages/count_tokens")),
}
SERVED_OR_RELAYED = ("responses", "messages")  # the proxy serves these itself, unless the operator has them relayed
