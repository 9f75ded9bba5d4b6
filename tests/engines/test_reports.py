"""A reply's report on its thinking, against the tokens that the real engines generated."""

from tests.engines.truth import decode
from tests.support.harness import SCHEMA
from tests.support.reports import ASK, reports_in


async def test_positions_fit_the_ids(puppet_client):
    tag = puppet_client.engine.script(thought="one and two and three and four " * 4 + "end", answer='{"answer": 5}')
    cases = [
        ({}, "model", ""),
        ({"thinking_budget": 12, "n": 2, "temperature": 1, "top_k": 1}, "budget", "\n</think>\n\n"),
        ({"answer_reserve": 22, "max_tokens": 44}, "reserve", "\n</think>\n\n"),
        ({"response_format": SCHEMA}, "model", None),  # who writes the closer depends on the engine's parser
    ]
    for fields, end, inserted in cases:
        reply = await puppet_client.chat(tag, return_token_ids=True, **ASK, **fields)
        reports = reports_in(reply)
        assert len(reports) == len(reply.choices)
        assert reports_in(await puppet_client.chat(tag, stream=True, **ASK, **fields)) == reports
        for report in reports:
            ids, start = reply.choices[report["index"]].ids, report["answer_start"]
            assert (report["thinking_end"], report["estimated"], report["thinking_tokens"]) == (end, False, start - 2)
            assert await decode(puppet_client, ids[start - 1 : start]) == "</think>"
            assert (await decode(puppet_client, ids[start:])).lstrip().startswith('{"answer"')
            assert inserted is None or await decode(puppet_client, [ids[at] for at in report["inserted"]]) == inserted
