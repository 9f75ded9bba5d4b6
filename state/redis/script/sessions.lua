-- Keeps turns and sessions.

-- Creates or renews a session, and charges for its present size.
local function keep_session(name)
  local session = key('session', name)
  redis.call('HSET', session, 'v', args.format)
  keep('session', name, args.session_bytes + args.owned_bytes * redis.call('HLEN', session), args.ttl)
end

-- Stores a turn's record. A turn that already has a different one becomes ambiguous.
local function remember(turn, record, session)
  local old = get('turn', turn)
  if old and old ~= record then
    record = args.ambiguous
  end
  -- This comes before the other writes, because a full server refuses only a script's first write.
  redis.call('SET', key('turn', turn), record, 'PX', args.ttl)
  if not old then
    disown('turn', turn) -- an expired record may have left its owners in the index
  end
  keep('turn', turn, args.entry_bytes + #record + own('turn', turn, session), args.ttl)
end

-- Returns the records of the first turns, until they fill a page, and renews them. A turn that has none gives false.
function operations.recall()
  local found, size = {}, 0
  for n, turn in ipairs(args.turns) do
    found[n] = get('turn', turn)
    if found[n] then
      renew('turn', turn, args.ttl)
      size = size + #found[n]
    end
    if size >= args.page_bytes then
      break
    end
  end
  renew_indexes('turn', args.ttl)
  return found
end

-- Whether this is the request's first final report. It marks a resumable stream as counted, because the stream's
-- owner may die after its final report, and the next owner then makes another.
local function first_ending(report)
  local stream = key('stream', report.id)
  return not report.owner or redis.call('EXISTS', stream) == 0 or redis.call('HSETNX', stream, 'counted', 1) == 1
end

-- Applies a report to its session, unless it is a repeat or a later final report has overtaken it.
-- Only a final report has counts.
local function report_to_session(report)
  local session, writer = key('session', report.session), 'writer:' .. args.writer
  local latest = tonumber(redis.call('HGET', session, writer)) or 0
  if not report.counts and report.number >= latest then
    redis.call('HSET', session, 'live:' .. report.id, now .. ' ' .. report.status)
  elseif report.counts and report.number > latest then
    redis.call('HSET', session, writer, report.number)
    redis.call('HDEL', session, 'live:' .. report.id)
    for name, count in pairs(first_ending(report) and report.counts or {}) do
      attempt(redis.call, 'HINCRBY', session, name, count)
    end
  end
end

-- Whether a session was erased after a request began. If so, the erasure is remembered for longer.
-- It takes the request's age, so that the proxies' clocks play no part.
local function erased_since(session, age)
  local erased = session and tonumber(get('erased', session))
  if not erased or erased <= exact_now - age then
    return false
  end
  keep('erased', session, args.entry_bytes, args.erased_ttl)
  return true
end

-- Applies one report, unless its stream was taken over or its session erased. Adds its session to `touched`.
local function take(report, touched)
  local owner = report.owner and redis.call('HGET', key('stream', report.id), 'owner')
  if owner and owner ~= report.owner then
    return
  elseif erased_since(report.session, report.age) then
    return forget('stream', report.id) -- its first batch may have come after the erasure
  end
  for _, turn in ipairs(report.thoughtless) do
    if get('turn', turn) then
      remember(turn, args.ambiguous)
    end
  end
  for turn, record in pairs(report.thoughts) do
    remember(turn, record, report.session)
  end
  if report.session then
    touched[report.session] = true
    report_to_session(report)
  end
end

-- Applies a batch of reports. A damaged record costs only the report that meets it.
function operations.write()
  drop_damaged_indexes('turn', 'session', 'stream', 'erased')
  local touched = {}
  for _, report in ipairs(args.reports) do
    attempt(take, report, touched)
  end
  for name in pairs(touched) do
    attempt(keep_session, name)
  end
end

-- Returns the server's time and a session's fields. The caller needs the time to tell the age of live reports.
function operations.session()
  return { now, redis.call('HGETALL', key('session', args.name)) }
end
