"""The call parser gives exact arguments, and neither loses nor invents anything, however the text is divided."""

import json

import pytest

from middleware.calls.draft import MAX_HELD
from middleware.calls.parser import STREAMED_HOLD
from middleware.events import FinishReason
from middleware.steps import Channel, Span
from tests.core.call_support import SYNTAXES, TABLES, Parsed, gathered, parse, parser_for, tools_with, written

STRING, INTEGER = {"type": "string"}, {"type": "integer"}
CALL = '<tool_call>\n{"name": "f", "arguments": {"a": 1}}\n</tool_call>'


def parsed(syntax, text, tools=None, **options):
    """Parses whole, and in small pieces, which must agree."""
    whole = parse(syntax, text, tools, **options)
    assert [parse(syntax, text, tools, size=size, **options) for size in (1, 3)] == [whole, whole]
    return whole


def xml(value, key="a"):
    return f"<tool_call>\n<function=f>\n<parameter={key}>\n{value}\n</parameter>\n</function>\n</tool_call>"


@pytest.mark.parametrize("by_text", [False, True])
@pytest.mark.parametrize("name", SYNTAXES)
def test_every_syntax_reads_two_calls_in_its_own_layout(name, by_text):
    found = parsed(name, written(SYNTAXES[name], [(tool, {"a": "x y"}) for tool in "fg"]) + "\n", by_text=by_text)
    assert found.text == ""
    assert [(tool, json.loads(text)) for tool, text in found.calls] == [("f", {"a": "x y"}), ("g", {"a": "x y"})]


@pytest.mark.parametrize(
    ("schema", "raw", "expected"),
    [
        (STRING, "null", '"null"'),
        (STRING, "007", '"007"'),
        (STRING, '"quoted"', r'"\"quoted\""'),
        (STRING, "\n  two\n\n", r'"\n  two\n\n"'),
        (STRING, "", '""'),
        (STRING, "a\n</parameter>\nb</function></tool_call>", r'"a\n</parameter>\nb</function></tool_call>"'),
        (INTEGER, "9007199254740993", "9007199254740993"),
        (INTEGER, " 5 ", "5"),
        (INTEGER, "five", '"five"'),
        (INTEGER, "007", '"007"'),
        ({"$ref": "#/$defs/Count"}, "5", "5"),
        ({"type": "number"}, "1.10", "1.10"),
        ({"type": "boolean"}, "True", "true"),
        ({"anyOf": [INTEGER, {"type": "null"}]}, "5", "5"),
        ({"anyOf": [INTEGER, {"type": "null"}]}, "None", "null"),
        ({"anyOf": [INTEGER, STRING]}, "5", "5"),
        ({"anyOf": [INTEGER, STRING]}, "5.5", '"5.5"'),
        ({"anyOf": [INTEGER, STRING]}, "5 ", '"5 "'),
        ({"anyOf": [INTEGER, STRING]}, "5 apples", '"5 apples"'),
        ({"type": ["string", "null"]}, "null", "null"),
        ({"type": ["string", "null"]}, "[1]", '"[1]"'),
        ({"enum": ["None", None]}, "None", '"None"'),
        ({"enum": [1, 2]}, "2", "2"),
        ({"type": "object"}, "{'x': [1, None, 'it\\'s \"so\"\\x07']}", '{"x": [1, null, "it\'s \\"so\\"\\u0007"]}'),
        ({"type": "array"}, "[1, 2", '"[1, 2"'),
        ({}, '{"x": 1}', '{"x": 1}'),
        ({}, '"x"', r'"\"x\""'),
    ],
)
def test_the_schema_decides_the_type_of_a_tagged_value(schema, raw, expected):
    assert parsed("qwen_xml", xml(raw), tools_with(a=schema)) == Parsed("", [("f", f'{{"a": {expected}}}')])


@pytest.mark.parametrize(
    ("syntax", "text", "arguments"),
    [
        (
            "hermes",
            '<tool_call>{ "name" : "f" , "arguments" : {"a":"</tool_call>"} }</tool_call>',
            '{"a":"</tool_call>"}',
        ),
        ("hermes", '<tool_call>{"arguments": {"a": 1}, "name": "f"}</tool_call>', '{"a": 1}'),
        ("hermes", '<tool_call>{"name": "f"}</tool_call>', "{}"),
        ("hermes", '<tool_call>{"name": "f", "arguments": {"a": "x\ny\\d"}}', r'{"a": "x\ny\\d"}'),
        ("qwen_xml", "<function=f>\n<parameter=a>x</parameter></function>\n</tool_call>", '{"a": "x"}'),
        ("qwen_xml", "<tool_call>\n<function=f>\n</function>\n</tool_call>", "{}"),
        ("glm", "<tool_call>f\n<arg_key>a</arg_key>\n<arg_value> x\n</arg_value>\n</tool_call>", r'{"a": " x\n"}'),
        ("glm", "<tool_call>f<arg_key>a</arg_key>x</arg_value></tool_call>", '{"a": "x"}'),
        (
            "gemma4",
            '<|tool_call>call:f{a:<|"|>\\n<|"|> "<|"|>,b:{c:[1,None]}}<tool_call|>',
            r'{"a":"\\n<|\"|> \"","b":{"c":[1,null]}}',
        ),
        ("gemma4", "<|tool_call>call:f{a:celsius,b:007}<tool_call|>", '{"a":"celsius","b":"007"}'),
        ("mistral", '[TOOL_CALLS]f[CALL_ID]abc123xyz[ARGS]{"a": 1}', '{"a": 1}'),
        ("llama3", '<|python_tag|>{"name": "f", "parameters": {}}', "{}"),
        ("hermes", r'<tool_call>{"name": "f", "arguments": "{\"a\": \"\\n\"}"}</tool_call>', r'{"a": "\n"}'),
        ("hermes", "<tool_call>{'name': 'f', 'arguments': {'a': [True, '\"']}}</tool_call>", r'{"a": [true, "\""]}'),
        ("hermes", '<tool_call>{"name": "f", "arguments": {"a": 1}}}</tool_call>', '{"a": 1}'),
        ("mistral", r'[TOOL_CALLS]f[ARGS]{"a": "\ud83e\udd9c \ud83e \x41"}', r'{"a": "\ud83e\udd9c \\ud83e \\x41"}'),
        ("minimax_m2", "<minimax:tool_call><invoke name='f'><parameter name=a>x</parameter></invoke>", '{"a": "x"}'),
        ("minimax_m2", "<minimax:tool_call><invoke name=f><parameter name='a[]'>x</parameter>", '{"a[]": "x"}'),
    ],
)
def test_the_ways_in_which_models_vary_a_call_are_read(syntax, text, arguments):
    assert parsed(syntax, text) == Parsed("", [("f", arguments)])


@pytest.mark.parametrize("then", ["", "g"])
@pytest.mark.parametrize(
    ("syntax", "tag"),
    [
        ("qwen_xml", "</parameter>\n"),
        ("qwen_xml", "</function>"),
        ("qwen_xml", "</function>\n</tool_call>"),
        ("glm", "</arg_value>"),
        ("glm", "</tool_call>"),
        ("minimax_m2", "</parameter>"),
        ("minimax_m2", "</invoke>"),
        ("deepseek_v4", "</｜DSML｜parameter>"),
        ("kimi_k2", "<|tool_call_end|>"),
        ("gemma4", "<tool_call|>"),
    ],
)
def test_a_call_that_lacks_its_closing_tags_is_read(syntax, tag, then):
    calls = [(tool, {"a": "x", "b": 2}) for tool in "f" + then]
    found = parsed(syntax, written(SYNTAXES[syntax], calls).replace(tag, ""), tools_with(a=STRING, b=INTEGER))
    assert (found.text, [(tool, json.loads(text)) for tool, text in found.calls]) == ("", calls)


@pytest.mark.parametrize("value", ["x\n<parameter=a>\ny", "x\n<parameter=c>\ny", "x <parameter=b>\ny"])
def test_only_an_argument_that_is_still_due_ends_a_value_without_its_closing_tag(value):
    assert parsed("qwen_xml", xml(value), tools_with(a=STRING, b=STRING)).calls == [("f", json.dumps({"a": value}))]


def test_text_around_calls_is_kept_without_the_newlines_that_touch_them():
    assert parsed("hermes", f"One.\n\n{CALL}\nTwo <b>.\n{CALL}\n\nThree.\n") == Parsed(
        "One.Two <b>.Three.\n", [("f", '{"a": 1}')] * 2
    )


@pytest.mark.parametrize(
    ("syntax", "text"),
    [
        ("hermes", "Write <tool_call> first,\n\nand </tool_call> last.\n"),
        ("hermes", CALL.replace("<", "<\0")),
        ("hermes", '{"name": "f", "arguments": {}}'),
        ("hermes", 'Hi.\n<tool_call>\n{"name": "f", "arguments": {"a": oops}}\n</tool_call>'),
        ("hermes", '<tool_call>\n{"name": "f", "arguments": {"a": 1}\n</tool_call>'),
        ("hermes", '<tool_call>{"name": "f", "arguments": {}} is how it goes.'),
        ("hermes", '<tool_call>\n{"name": "f", "arguments": {"a": "no end'),
        ("qwen_xml", "Like so:\n" + xml("x").replace("tool_call", "tool\0_call")),
        ("qwen_xml", "Write <function=f>\n</function>"),
        ("qwen_xml", "<function=unknown>\n</function>"),
        ("qwen_xml", "<tool_call>\n<function=f>\n<parameter=a>\nno end\n"),
        ("kimi_k2", "<|tool_calls_section_begin|><|tool_call_begin|>functions.:0<|tool_call_argument_begin|>{}"),
        ("glm", "The <tool_call> tag ends with </tool_call>."),
        ("glm", "Write <tool_call>name</tool_call> to call."),
        ("glm", "<tool_call>f"),
        ("hermes", '<tool_call>{"name": "f", "arguments": "{' + "x" * 100 + '}"}</tool_call>'),
        ("llama3", 'Try {"name": "f", "parameters": {}}'),
        ("llama3", '{"name": "Paris", "parameters": {}}'),
    ],
)
def test_a_mention_or_a_malformed_call_stays_text(syntax, text):
    assert parsed(syntax, text, hold=STREAMED_HOLD) == Parsed(text.replace("\0", ""), [])


def test_a_call_that_goes_wrong_after_it_began_to_stream_is_marked_and_its_rest_is_text():
    good = '{"a": "' + "x" * 100 + '", "b": '
    found = parsed("hermes", f'<tool_call>{{"name": "f", "arguments": {good}oops}}}}</tool_call>', hold=STREAMED_HOLD)
    assert found == Parsed("oops}}</tool_call>", [("f", good)], broken=1)


@pytest.mark.parametrize(
    ("syntax", "text", "expected"),
    [
        ("hermes", '<tool_call>\n{"name": "f", "arguments": {"a": 12', Parsed("", [("f", '{"a": 12')])),
        ("hermes", '<tool_call>\n{"name": "f', Parsed('<tool_call>\n{"name": "f', [])),
        ("qwen_xml", "<tool_call>\n<function=f>\n<parameter=a>\nx\n", Parsed("", [("f", r'{"a": "x\n')])),
        (
            "qwen_xml",
            "<tool_call>\n<function=f>\n<parameter=a>\nx\n</parameter>\n<par",
            Parsed("", [("f", '{"a": "x"')]),
        ),
        ("glm", "<tool_call>f", Parsed("<tool_call>f", [])),
    ],
)
def test_a_call_that_a_limit_cuts_goes_out_as_far_as_it_got(syntax, text, expected):
    assert parsed(syntax, text, tools_with(a=STRING), finish=FinishReason.LENGTH) == expected


@pytest.mark.parametrize("value", ["x" * 1000, "[" + "1, " * 300])
def test_a_long_value_streams_before_it_ends(value):
    parser = parser_for("qwen_xml", tools_with(a={"type": "array"} if "[" in value else STRING), hold=STREAMED_HOLD)
    text = TABLES["qwen_xml"].mark(xml(value).partition("\n</parameter>")[0])
    assert gathered(parser.read([Span(Channel.ANSWER, text)])).calls[0][1].endswith(value)


@pytest.mark.parametrize(
    "start",
    ['{"name": "', '{"name": "f", "arguments": "{', '{"arguments": {"a": "', '{"name": "f", "arguments": {"a": "'],
)
def test_what_is_held_is_bounded(start):
    parser = parser_for("hermes", tools_with())
    spans = parser.read([Span(Channel.ANSWER, TABLES["hermes"].mark("<tool_call>") + start + "x" * (MAX_HELD + 1))])
    assert sum(len(span.text) for span in spans) > MAX_HELD


@pytest.mark.parametrize(("syntax", "text"), [("qwen_xml", xml("{'x': [1, 2]}")), ("hermes", CALL)])
def test_a_copy_reads_on_without_changing_the_original(syntax, text):
    marked, parser, spans = TABLES[syntax].mark(text), parser_for(syntax, tools_with()), []
    for character in marked:
        parser.copy().read([Span(Channel.ANSWER, character + "3, junk")], FinishReason.STOP)
        spans += parser.read([Span(Channel.ANSWER, character)])
    assert gathered(spans) == parse(syntax, text)
