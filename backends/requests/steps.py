"""Asks an engine for steps as coarse as a plan allows, where they can be read as exactly as single tokens."""

from backends.engine_request import EngineRequest
from backends.model import ModelClient
from backends.profile import Profile
from middleware.request.model import Request
from middleware.request.plan import Plan


def may_be_whole(model: ModelClient, plan: Plan, request: Request) -> bool:
    """Whether a first leg is better not streamed, because its engine lets no request choose the size of its steps."""
    profile = model.profile
    if not (plan.pace.whole and profile.capabilities.whole_has_ids) or model.backend.cuts_silence:
        return False
    if request.logprobs:
        return False  # they can make a long reply many megabytes, and other streams would wait while it is parsed
    if profile.engine_splits(tools=request.has_tools):
        return False  # SGLang's reasoning parsers go by the text alone, and split a whole reply worse than a stream
    # A marker inside a stop string is among the ids, though it has been cut from the text.
    stops_at_marker = profile.format and any(tag in stop for stop in request.stops for tag in profile.format.tags)
    return _reads_in_bulk(profile, request) and not stops_at_marker


def coarsened(leg: EngineRequest, model: ModelClient, plan: Plan, request: Request) -> EngineRequest:
    """Adds the size of its steps to a streamed leg, unless the client has chosen one. Returns the same leg."""
    profile = model.profile
    if plan.pace.step == 1 or not (profile.capabilities.takes_interval and leg.streamed and leg.traits.has_ids):
        return leg
    if leg.traits.lagging and profile.format:
        return leg  # text that lags hides the place of a marker in its step
    if _reads_in_bulk(profile, request):
        leg.body.setdefault("stream_interval", plan.pace.step)
        leg.traits.coarse = True
    return leg


def _reads_in_bulk(profile: Profile, request: Request) -> bool:
    """Whether a long step can be read as exactly as its single tokens, with few of its ids decoded or none."""
    if request.has_tools and not profile.syntax_for(request):
        return False  # an engine's tool parser may lose calls or text that it would keep in small pieces
    format, table = profile.format, profile.table
    if format is None:
        return not profile.engine_splits(tools=request.has_tools)  # only the steps then show which tokens are thinking
    if not (profile.tokenizes and table.by_id and table.recountable) or format.engine_only:
        return False
    if table.atomic or not profile.engine_splits(tools=request.has_tools):
        return True
    # Each token is then placed by the text of its step, and the count is settled at the end.
    return format.routed and not (request.logprobs or request.view.ids)
