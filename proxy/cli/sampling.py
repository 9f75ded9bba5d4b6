"""Sends the sample requests of `thinkproxy check` through the proxy, and judges the set-up by their replies."""

from dataclasses import dataclass, field

import aiohttp

from backends.probe.findings import ADD_TOOL_PARSER, PIN, finding
from backends.profile import Profile
from backends.samples import QUESTION
from middleware.types import Json
from proxy.config.catalogue import built_in

BUDGET = 8
_TOKENS = 256
_TOOL_TOKENS = 1024  # this is larger, because a tool call comes only after all the thinking
_WEATHER = {"role": "user", "content": "What is the weather in Paris?"}
_CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
_FUNCTION = {"name": "get_weather", "description": "Tells the weather in a city.", "parameters": _CITY}
_SEE_LOG = "See the engine's log."


@dataclass(slots=True)
class Sampler:
    """Tries one model as a client would, and collects the samples and findings for its report."""

    session: aiohttp.ClientSession
    proxy: str  # the proxy's URL
    profile: Profile
    samples: Json = field(default_factory=dict)
    problems: list[Json] = field(default_factory=list)
    limits: list[Json] = field(default_factory=list)

    async def run(self) -> None:
        """Tries a plain request and then, if it succeeds and replies are split, a budget and tools."""
        if await self._plain() and not self.profile.unsplit:
            takes_budget = self.profile.format is not None and await self._budget()
            await self._tools(takes_budget)

    async def _plain(self) -> bool:
        """Tries a request with no budget or tools, and returns whether it succeeded."""
        sample = await self._ask(QUESTION, {"max_tokens": _TOKENS})
        if "error" in sample:
            self._note_failure("The sample", sample)
            return False
        self.samples["sample"] = sample
        if not self.profile.unsplit:
            self._judge("The sample", sample)
        return True

    async def _budget(self) -> bool:
        """Tries a request with a small thinking budget, and returns whether it succeeded."""
        sample = await self._ask(QUESTION, {"max_tokens": _TOKENS, "thinking_budget": BUDGET})
        if "error" in sample:
            self._note_failure("A request with a budget", sample)
            return False
        self.samples["budget_sample"] = sample
        if sample["reasoning_tokens"] > BUDGET:
            self.problems.append(finding(f"A budget of {BUDGET} tokens did not hold.", f"{PIN}."))
        self._judge("The sample with a budget", sample)
        return True

    async def _tools(self, takes_budget: bool) -> None:
        """Tries to get a tool call, and then tries the same with a budget if the model takes one."""
        fields: Json = {"max_tokens": _TOOL_TOKENS, "tools": [{"type": "function", "function": _FUNCTION}]}
        sample = await self._ask(_WEATHER, fields)
        if sample.get("status") == 400:
            self.limits.append(finding(f"The engine refuses tools: {sample['error']['message']}", ADD_TOOL_PARSER))
            return
        if "error" in sample:
            self._note_failure("A request with tools", sample)
            return
        syntax = self.profile.own_calls.syntax
        if self.profile.capabilities.parses_tools is False and not (syntax or sample["tool_calls"]):
            self.limits.append(finding("The engine has no tool parser, so calls arrive as text.", ADD_TOOL_PARSER))
            return
        self._judge("The sample with tools", sample)
        if not sample["tool_calls"]:  # a model is free to answer without the tool
            fields["tool_choice"] = "required"
            forced = await self._ask(_WEATHER, fields)
            sample = forced if forced.get("tool_calls") else sample
        self.samples["tool_sample"] = sample
        if not sample["tool_calls"]:
            what = "No tool call came back, even when one was required."
            parser = f"the tool syntax {syntax.name}" if syntax else "the engine's --tool-call-parser"
            self.limits.append(finding(what, f"Check that {parser} is the one for this model."))
        elif sample["finish_reason"] == "length":
            what = f"The model's tool call had not ended after {_TOOL_TOKENS} tokens, so it could not be checked."
            self.limits.append(finding(what, "Try a request with one of your own tools."))
        elif takes_budget:
            cut = await self._ask(_WEATHER, {**fields, "thinking_budget": BUDGET})
            if "error" in cut:
                self._note_failure("A request with tools and a budget", cut)
            else:
                self._judge("The sample with tools and a budget", cut)

    def _note_failure(self, subject: str, sample: Json) -> None:
        """Notes a failed request, as a limit if the model does not support a control, and otherwise as a problem."""
        error = sample["error"]
        if error.get("code") == "unsupported_control":
            self.limits.append(finding(f"{subject} is refused: {error['message']}", "Other requests are served."))
        else:
            self.problems.append(finding(f"{subject} failed: {error['message']}", _SEE_LOG))

    def _judge(self, subject: str, sample: Json) -> None:
        """Notes the signs of a wrong format in a sample: a missing answer, or a marker left in the answer."""
        if sample["finish_reason"] == "stop" and not (sample["content"].strip() or sample["tool_calls"]):
            what = f"{subject} ended with no answer. The proxy may have missed the tag that ends the thinking."
            self.problems.append(finding(what, f"{PIN}."))
        markers = (marker for each in built_in() for marker in each.end + each.answer_end + each.header_end)
        if marker := next((marker for marker in markers if " " not in marker and marker in sample["content"]), None):
            self.problems.append(finding(f"{subject} has an answer that holds the marker {marker}.", f"{PIN}."))

    async def _ask(self, question: Json, fields: Json) -> Json:
        """Sends one request, and returns a sample of its reply, or its `error` and `status` if it failed."""
        body: Json = {"model": self.profile.model, "messages": [question], "temperature": 0, **fields}
        if self.profile.switch:
            body["enable_thinking"] = True
        async with self.session.post(f"{self.proxy}/v1/chat/completions", json=body) as response:
            reply = await response.json()
        if response.status != 200:
            return {"error": reply["error"], "status": response.status}
        choice, usage = reply["choices"][0], reply["usage"]
        return {
            "question": question["content"],
            "reasoning_content": choice["message"].get("reasoning_content") or "",
            "content": choice["message"]["content"] or "",
            "tool_calls": [call["function"] for call in choice["message"].get("tool_calls") or ()],
            "finish_reason": choice["finish_reason"],
            "reasoning_tokens": usage["completion_tokens_details"]["reasoning_tokens"],
            "completion_tokens": usage["completion_tokens"],
        }
