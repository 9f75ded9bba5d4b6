"""The count of thinking tokens at the edges of a header, where it could depend on how the tokens were batched."""

import pytest

from middleware.steps import Evidence
from tests.core.support import FORMATS, split
from tests.support.scripted import Tokenizer


def results(name, script, tags_are_tokens):
    """Returns every distinct result that the script gives, over batchings and kinds of evidence."""
    format = FORMATS[name]
    tokenizer = Tokenizer(added=format.tags if tags_are_tokens else [])
    return {
        split(format, tokenizer, script, batches, evidence, lag=lag)
        for batches in ([1], [2], [3], [4], [5], [7], [4, 5], [1, 7, 2])
        for evidence, lag in [(Evidence.IDS, 0), (Evidence.IDS, 5), (Evidence.COUNTS, 0)]
    }


@pytest.mark.parametrize("tags_are_tokens", [True, False], ids=["tokens", "text"])
@pytest.mark.parametrize(
    ("rest", "expected"),
    [
        ("<|eom|><|start|>assistant to=user<|message|>\0a\0to=self<|message|>", ("a", "a", "", 1)),
        ("to=user<|message|>\0b\0to=self<|message|>\0c", ("ac", "b", "", 2)),
        ("to=self<|message|>\0c", ("ac", "", "", 2)),
    ],
    ids=["after-an-answer", "between-messages", "inside-the-thinking"],
)
def test_a_marker_that_is_a_whole_header_is_not_counted(rest, expected, tags_are_tokens):
    assert results("muse", f" to=self<|message|>\0a\0{rest}", tags_are_tokens) == {expected}


@pytest.mark.parametrize("tags_are_tokens", [True, False], ids=["tokens", "text"])
def test_an_overlong_header_with_a_character_of_several_tokens_has_one_count(tags_are_tokens):
    words = "long " * 60
    [(thinking, answer, _, count)] = results("harmony", f"<|channel|>\0analysis\0🦜\0{words}", tags_are_tokens)
    assert (thinking, answer) == (f"🦜{words}", "")
    assert 0 < count < 20  # only the words after the header's limit
