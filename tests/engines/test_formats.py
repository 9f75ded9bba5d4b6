"""Detection on the real engines, with no configuration."""

import json
from dataclasses import replace

import pytest

from tests.engines import rig
from tests.engines.puppet.families import FAMILIES
from tests.engines.puppet.folder import template_of
from tests.support.harness import OFF, checked, proxy_before


@pytest.mark.parametrize("name", rig.ENGINES)
async def test_renamed_special_markers_and_several_tokens_a_chunk(name, log):
    qwen, opener, closer = FAMILIES["qwen3"], "<|inner_prefix|>", "<|inner_suffix|>"
    family = replace(qwen, special=[*qwen.special, opener, closer], plain=[], opener=opener + "\n", closer=closer)
    files = {"chat_template.jinja": template_of(qwen).replace("<think>", opener).replace("</think>", closer)}
    with rig.serve_puppet(name, family, tool_parser=False, files=files, flags=["--stream-interval", "4"]) as engine:
        async with proxy_before(engine) as client:
            tag = engine.script(thought="A parrot 🦜 says 五.", answer="你好 🎉")
            reply = await client.both(tag)
            assert (reply.split, log[-1]["format"]) == (("A parrot 🦜 says 五.", "你好 🎉"), "apertus")
            written = engine.transcripts(tag)[0].pieces
            assert reply.reasoning_tokens == [closer.encode() in piece for piece in written].index(True) - 1
            assert (await client.both(tag, **OFF)).split == ("", "你好 🎉")


async def test_check(puppet):
    report = await checked(puppet)
    (model,) = report["backends"][0]["models"]
    assert report["ok"] and (model["engine"], model["version"]) == (puppet.name, rig.engine_version(puppet.name))
    added = json.loads((puppet.folder / "tokenizer.json").read_text())["added_tokens"]
    (closer,) = (token["id"] for token in added if token["content"] == "</think>")
    found = [model["format"], model["marker_ids"]["</think>"], model["switch"]["name"], model["history_field"]]
    assert found == ["think", closer, "enable_thinking", "reasoning_content"]
