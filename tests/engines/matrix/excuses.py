"""Decides whether a failure is the engine's, by sending the same request straight to it.

That the engine alone does not split without a parser, has no budgets, or binds a grammar over the thinking excuses
nothing: those are what the proxy is for. Where the proxy parses the calls, only the template can excuse a request with
tools: it may refuse the conversation, or leave something out of the prompt.
"""

COUNTS = {"counted_tokens", "reasoning_tokens", "completion_tokens", "prompt_tokens", "estimated"}
CONTROLS = {"thinking_budget", "answer_reserve", "reasoning_effort"}


async def excuse_for(mismatch, engine_splits):
    """Gives the reason for which a mismatch is excused, or None, and the engine's own exchange.

    `engine_splits` says that the engine's parser is in charge, since it cannot be bypassed.
    """
    if "contract" in mismatch.differences:
        return None, None
    alone = await mismatch.exchange.at_the_engine_alone()
    return _reason(mismatch, alone, engine_splits), alone


def _reason(mismatch, alone, engine_splits):
    ours = mismatch.exchange
    wrong = mismatch.differences.keys() - COUNTS
    also_wrong = alone.differences(mismatch.expected, tidy=lambda text: text.strip("\n")).keys()
    if "status" in wrong:
        # An error of ours is no better than the engine's unless it is of the same class.
        same_error = "status" in also_wrong and ours.reply.status // 100 == alone.reply.status // 100
        return "the engine refuses the request" if same_error and not ours.must_be_served else None
    if "calls" in wrong:
        wrong -= {"content"}  # a call that is not parsed stays in the text
    if not wrong or not wrong <= also_wrong:
        return None
    if "prompt" in wrong:
        return "the engine's own prompt lacks it"
    if "tools" in ours.body and ours.asker.set_up.proxy_parses_calls:
        return None
    if "calls" in wrong and not ours.asker.set_up.tool_parser:
        return "the template shows no call, and the engine parses none"

    has_parser = ours.asker.set_up.reasoning_parser
    # The proxy matches stop strings itself, but leaves those that hold a marker to the engine.
    own_stops = [stop for stop in ours.body.get("stop", ()) if ours.asker.family.closer not in stop]
    has_controls = bool(own_stops or CONTROLS & ours.body.keys())
    wrote_the_call = any("Paris" in leg.text for leg in alone.legs)
    if "calls" in wrong and wrote_the_call and ("thinking" not in wrong or engine_splits):
        return "the engine does not parse the call"
    if alone.overruled:
        asks_for_a_grammar = "tools" in ours.body or "response_format" in ours.body
        if not ours.overruled or (asks_for_a_grammar and (has_controls or not has_parser)):
            return None
        return "the engine's grammar forbids the reply"
    if has_parser and engine_splits and not has_controls:
        return "the engine's reasoning parser splits it wrongly"
    return None
