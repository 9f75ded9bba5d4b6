"""Works out the operator's policy for one model, from its entry in the config and the general settings."""

from middleware.request.pace import Patience
from middleware.request.plan import Policy
from proxy.config.settings import Settings


def policy_for(settings: Settings, model: str, callers_cap: int | None = None) -> Policy:
    rule = settings.rule_for(model)
    schema_after_thinking = rule.schema_after_thinking
    sampling = {True: rule.thinking_sampling, False: rule.non_thinking_sampling}
    return Policy(
        budget=rule.budget,
        max_budget=min((cap for cap in (rule.max_budget, callers_cap) if cap is not None), default=None),
        effort_budgets={str(level): tokens for level, tokens in rule.effort_budgets.items()},
        wrap_up=settings.wrap_up if rule.wrap_up is None else rule.wrap_up,
        answer_reserve=settings.answer_reserve if rule.answer_reserve is None else rule.answer_reserve,
        schema_after_thinking=settings.schema_after_thinking
        if schema_after_thinking is None
        else schema_after_thinking,
        stop_loops=settings.stop_loops if rule.stop_loops is None else rule.stop_loops,
        hold_tool_calls=settings.hold_tool_calls,
        sampling={on: values.model_dump(exclude_none=True) for on, values in sampling.items() if values},
        patience=Patience(settings.engine_timeout, settings.hang_timeout) if settings.coarse_steps else None,
    )
