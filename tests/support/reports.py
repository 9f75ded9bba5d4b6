"""Reads a reply's reports on its thinking, and checks them against its ids and logprobs."""

ASK = {"return_thinking_report": True}
LOGPROBS = {**ASK, "logprobs": True, "top_logprobs": 1}
TOKENS = {**LOGPROBS, "return_token_ids": True}  # SGLang refuses this for a stream


def reports_in(reply):
    """Returns the reports, which exactly one event must have."""
    holders = (event.get("response", event) for event in reply.events)
    (reports,) = [holder["thinking_report"] for holder in holders if "thinking_report" in holder]
    return reports


def check_positions(reply, *, opened=False):
    """Checks a Chat reply with logprobs in the `<think>` format. Only the proxy's tokens have no `top_logprobs`."""
    reports = reports_in(reply)
    assert [report["index"] for report in reports] == sorted(reply.choices)
    assert sum(report["thinking_tokens"] for report in reports) == reply.reasoning_tokens
    for report in reports:
        parts = [part for event in reply.events for part in event["choices"] if part["index"] == report["index"]]
        entries = [entry for part in parts for entry in (part.get("logprobs") or {}).get("content") or ()]
        texts = [entry["token"] for entry in entries]
        ids = reply.choices[report["index"]].ids
        assert not report["estimated"], (report, texts, ids)
        assert not ids or len(ids) - len(entries) in (0, 1), "only the end of the turn may lack its logprob"
        ours = [at for at, entry in enumerate(entries) if not entry["top_logprobs"]]
        # Before a schema, the engine stops at the model's closer. It may have sent that token's logprob already.
        assert report["inserted"] == ours or ([texts[at] for at in report["inserted"]], ours) == (["</think>"], [])
        if "</think>" in texts:
            closer = texts.index("</think>")
            assert (report["answer_start"], report["thinking_tokens"]) == (closer + 1, closer - (not opened))
        else:
            assert report["answer_start"] == (None if report["thinking_tokens"] else 0)
    return reports
