"""Stop strings match the answer alone, and give the same reply however the tokens are batched."""

import pytest

from middleware.events import ChoiceEnd, FinishReason
from middleware.output.stops import StopRules
from middleware.steps import CallFragment, Evidence, Step
from tests.core.support import (
    TOKENIZER,
    any_batches,
    any_script,
    choice_for,
    end_at_stop,
    feed,
    ids_of,
    parts_of,
    seeded,
    split_of,
    steps_for,
)

any_step_size = pytest.mark.parametrize("size", [1, 2, 50])


def stopped(script, stops, batches=(1,), *, min_tokens=0, **view):
    """Returns a finished choice, in a format in which the model may think again after it has begun to answer."""
    choice = choice_for("think_reopen", stops=StopRules(tuple(stops), min_tokens=min_tokens), **view)
    return end_at_stop(feed(choice, steps_for(script, batches, ends=True)))


def parts_and_stop(choice):
    events = choice.take_events()
    [end] = (event for event in events if isinstance(event, ChoiceEnd))
    return parts_of(events), end.stop_string


@any_step_size
@pytest.mark.parametrize(
    ("answer", "stops", "text", "stop"),
    [
        pytest.param("a END b", ["END"], "a ", "END", id="one-token"),
        pytest.param("a E\0N\0D b", ["END"], "a ", "END", id="several-tokens"),
        pytest.param("a EN", ["END"], "a EN", None, id="only-its-beginning"),
        pytest.param("a\0a\0a\0b c", ["aab"], "a", "aab", id="after-a-false-start"),
        pytest.param("a b c d", ["a b c", "b"], "a ", "b", id="the-first-to-end-wins"),
        pytest.param("a b c d", ["c", "b c"], "a ", "b c", id="of-two-that-end-together-the-longer-wins"),
        pytest.param("a🦜b", ["🦜"], "a", "🦜", id="a-character-of-several-tokens"),
        pytest.param("\n\na\nb", ["\n"], "a", "\n", id="not-in-the-padding"),
    ],
)
def test_the_answer_ends_before_the_stop_string(answer, stops, text, stop, size):
    thinking = f"x {stops[0]} y"
    choice = stopped(f"<think>{thinking}</think>{answer}", stops, [size])
    assert parts_and_stop(choice) == ([("thinking", thinking), ("text", text)], stop)


def test_the_client_can_ask_to_keep_the_stop_string():
    assert parts_and_stop(stopped("a ENDING", ["END"], keep_stop=True)) == ([("text", "a END")], "END")


@pytest.mark.parametrize(("min_tokens", "text"), [(1, "a "), (2, "a END b ")])
def test_no_string_stops_a_choice_within_its_minimum_of_tokens(min_tokens, text):
    assert parts_and_stop(stopped("a END b END c", ["END"], min_tokens=min_tokens)) == ([("text", text)], "END")


def test_only_text_that_may_begin_a_stop_string_is_held_back():
    choice = choice_for(stops=StopRules(("END",)))
    shown = [split_of(feed(choice, [step]).take_events())[1] for step in steps_for("a E\0N\0Eat E", ends=True)]
    assert shown == ["a", " ", "", "ENEat", " ", "E"]


def test_held_text_comes_before_a_call_that_the_engine_has_parsed():
    choice = choice_for(evidence=Evidence.COUNTS, stops=StopRules(("END",)))
    feed(choice, [Step(text="a E", tokens=2), Step(tokens=1, tool_calls=[CallFragment(0, "id", "f", "END", {})])])
    assert parts_of(choice.take_events()) == [("text", "a E"), ("tool_call", "fEND")]


def test_a_stop_string_overrules_the_engines_finish_in_the_same_step():
    [step] = steps_for("a END b", [50])
    step.finish = FinishReason.LENGTH
    choice = end_at_stop(feed(choice_for(stops=StopRules(("END",))), [step]))
    assert choice.finish is FinishReason.STOP
    assert parts_and_stop(choice) == ([("text", "a ")], "END")


@any_step_size
def test_a_stop_string_does_not_match_across_a_second_thought(size):
    choice = stopped("<think>a</think>E<think>b</think>ND", ["END"], [size])
    assert parts_and_stop(choice) == ([("thinking", "a"), ("text", "E"), ("thinking", "b"), ("text", "ND")], None)


@any_step_size
def test_a_stop_string_that_never_matches_leaves_the_order_alone(size):
    choice = stopped("<think>a</think>First<think>b</think>\nSecond", ["zzz"], [size], exact_text=True)
    expected = [("thinking", "a"), ("text", "First"), ("thinking", "b"), ("text", "\nSecond")]
    assert parts_and_stop(choice) == (expected, None)


@any_step_size
def test_tokens_after_the_stop_string_count_nowhere(size):
    choice = stopped("<think>a</think>b END c<think>d e</think>f", ["END"], [size], ids=True)
    ids = TOKENIZER.script("<think>a</think>b END")
    assert (ids_of(choice.take_events()), list(choice.ids), choice.tokens) == (ids, ids, 5)
    assert (choice.thought, choice.thinking_tokens) == (b"a", 1)


@any_step_size
@pytest.mark.parametrize("script", ["a<think>secret</think> b END c", "a b END<think>secret"])
def test_a_stop_string_shows_the_ids_of_the_answer_and_none_of_hidden_thinking(script, size):
    choice = choice_for("think_reopen", stops=StopRules(("END",)), ids=True, hide_thinking=True)
    end_at_stop(feed(choice, steps_for(script, [size])))
    assert TOKENIZER.decode(ids_of(choice.take_events())) == "a b END"


def up_to_stop(parts, stops):
    """Reads the parts one character at a time, until the text of one ends with a stop string."""
    for at, (kind, text) in enumerate(parts):
        for end in range(len(text) + 1) if kind == "text" else ():
            if found := [stop for stop in stops if text[:end].endswith(stop)]:
                stop = max(found, key=len)
                before = text[: end - len(stop)]
                return parts[:at] + [(kind, before)] * bool(before), stop
    return parts, None


def test_parts_keep_the_order_and_text_that_the_model_wrote_in_any_batching():
    matched = 0
    for rng in seeded(300):
        stops, batches = rng.sample(["ab", "b a", "aab", "🦜a", "c🦜", "zzz"], 2), rng.choice([[50], any_batches(rng)])
        texts = ["\0".join(rng.choices(["a", "b", " a", "c", "🦜", "z"], k=rng.randint(1, 4))) for _ in range(6)]
        script = "<think>{}</think>{}<think>{}</think>{}<think>{}</think>{}".format(*texts)
        written = [(kind, text.replace("\0", "")) for kind, text in zip(["thinking", "text"] * 3, texts, strict=True)]
        expected = up_to_stop(written, stops)
        assert parts_and_stop(stopped(script, stops, batches)) == expected, (script, stops, batches)
        matched += expected[1] is not None
    assert 50 < matched < 250


def test_padding_and_stray_markers_give_the_same_reply_in_any_batching():
    def reply(script, stops, batches, view):
        choice = stopped(script, stops, batches, **view)
        # Only a later step may show that a newline is no padding, and the tokens of that step are then counted.
        counts = None if "\n" in "".join(stops) else (choice.tokens, choice.thinking_tokens)
        return parts_and_stop(choice), choice.thought, counts

    for rng in seeded(300):
        script = "<think>a</think>" + any_script(rng, ["<think>", "</think>", "a", "b", " ", "\n", "\n\n", "🦜"])
        stops, batches = rng.sample(["ab", "\n", "a\n", "\n\nb", " a", "zzz"], 2), rng.choice([[50], any_batches(rng)])
        view = {name: rng.random() < 0.5 for name in ("exact_text", "keep_stop")}
        assert reply(script, stops, batches, view) == reply(script, stops, [1], view), (script, stops, batches, view)
