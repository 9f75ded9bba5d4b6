-- Every operation on one scope's records, each atomic. Their keys share a hash tag, and so a cluster slot.
-- KEYS[1] is the prefix of those keys. ARGV is the operation's name, then its arguments as JSON.

local base, args = KEYS[1], cjson.decode(ARGV[2])
local clock = redis.call('TIME')
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)
local exact_now = clock[1] * 1000 + clock[2] / 1000
local operations = {}

local function key(kind, name)
  return base .. kind .. ':' .. name
end

-- Like pcall, but only for what damaged data causes. Anything else, such as OOM or NOPERM, is an outage.
local function attempt(action, ...)
  local ok, result = pcall(action, ...)
  if ok then
    return true, result
  end
  local message = type(result) == 'table' and result.err or tostring(result)
  for _, sign in ipairs({ 'WRONGTYPE', 'not an integer', 'would overflow', 'attempt to' }) do
    if string.find(message, sign, 1, true) then
      return false
    end
  end
  error(result, 0)
end

-- Unlike GET, this takes a key of another type for a missing one.
local function get(kind, name)
  return redis.call('MGET', key(kind, name))[1]
end

-- Each kind of record has an index of expiry times and one of sizes, which keep it within its bound.
-- A third pairs records with the sessions that stored them, in both orders, for as long as the record lives.

local indexes = { expiry = 'zset', sizes = 'hash', owners = 'zset' }

local function drop_damaged_indexes()
  for _, kind in ipairs({ 'turn', 'session', 'stream', 'erased' }) do
    for index, wanted in pairs(indexes) do
      local found = redis.call('TYPE', key(index, kind)).ok
      if found ~= wanted and found ~= 'none' then
        redis.call('UNLINK', key(index, kind))
      end
    end
  end
end

local function paired(kind, side, name, most)
  local prefix = side .. ':' .. name
  local first, beyond = '[' .. prefix .. ':', '(' .. prefix .. ';'
  local found = redis.call('ZRANGEBYLEX', key('owners', kind), first, beyond, 'LIMIT', 0, most)
  for n, member in ipairs(found) do
    found[n] = string.sub(member, #prefix + 2)
  end
  return found
end

local function pair(name, session)
  return 'record:' .. name .. ':' .. session, 'session:' .. session .. ':' .. name
end

-- Returns what the record's owners add to its size.
local function own(kind, name, session)
  local count = #paired(kind, 'record', name, args.max_owners)
  if session and count < args.max_owners then
    local one, other = pair(name, session)
    count = count + math.min(redis.call('ZADD', key('owners', kind), 0, one, 0, other), 1)
  end
  return count * args.owned_bytes
end

local function disown(kind, name)
  for _, session in ipairs(paired(kind, 'record', name, -1)) do
    redis.call('ZREM', key('owners', kind), pair(name, session))
  end
end

local function forget(kind, name)
  disown(kind, name)
  local sizes = key('sizes', kind)
  local size = redis.call('HGET', sizes, name)
  if size then
    attempt(redis.call, 'HINCRBY', sizes, 'total', 0 - (tonumber(size) or 0))
    redis.call('HDEL', sizes, name)
  end
  redis.call('ZREM', key('expiry', kind), name)
  redis.call('UNLINK', key(kind, name))
end

local function renew(kind, name, ttl)
  redis.call('PEXPIRE', key(kind, name), ttl)
  redis.call('ZADD', key('expiry', kind), now + ttl, name)
end

local function renew_indexes(kind, ttl)
  for index in pairs(indexes) do
    redis.call('PEXPIRE', key(index, kind), ttl)
  end
end

local function keep(kind, name, size, ttl)
  if size > args.limit then
    return forget(kind, name)
  end
  local sizes, expiry = key('sizes', kind), key('expiry', kind)
  local total, before = unpack(redis.call('HMGET', sizes, 'total', name))
  redis.call('HSET', sizes, 'total', (tonumber(total) or 0) + size - (tonumber(before) or 0), name, size)
  renew(kind, name, ttl)
  for _, old in ipairs(redis.call('ZRANGEBYSCORE', expiry, '-inf', now, 'LIMIT', 0, 64)) do
    forget(kind, old)
  end
  while tonumber(redis.call('HGET', sizes, 'total')) > args.limit do
    local oldest = redis.call('ZRANGE', expiry, 0, 0)[1]
    if not oldest then -- Redis evicted the index
      redis.call('DEL', sizes)
      break
    end
    forget(kind, oldest)
  end
  renew_indexes(kind, ttl)
end

-- A write, because a replica or a full server answers a read.
function operations.check()
  redis.call('SET', base, args.format, 'EX', 10)
end

-- Turns and sessions.

local function keep_session(name)
  local session = key('session', name)
  redis.call('HSET', session, 'v', args.format)
  keep('session', name, args.session_bytes + args.owned_bytes * redis.call('HLEN', session), args.ttl)
end

local function remember(turn, record, session)
  local old = get('turn', turn)
  if old and old ~= record then
    record = args.ambiguous
  end
  redis.call('SET', key('turn', turn), record, 'PX', args.ttl) -- first: a full server refuses only a first write
  if not old then
    disown('turn', turn) -- it may have expired
  end
  keep('turn', turn, args.entry_bytes + #record + own('turn', turn, session), args.ttl)
end

function operations.recall()
  local found = {}
  for n, turn in ipairs(args.turns) do
    found[n] = get('turn', turn)
    if found[n] then
      renew('turn', turn, args.ttl)
    end
  end
  renew_indexes('turn', args.ttl)
  return found
end

-- A stream's owner may die after its last report, and the next owner then makes another.
local function first_ending(report)
  local stream = key('stream', report.id)
  return not report.owner or redis.call('EXISTS', stream) == 0 or redis.call('HSETNX', stream, 'counted', 1) == 1
end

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

-- A report has its request's age, not its time, so that the proxies' clocks play no part.
local function voided(report)
  local erased = report.session and tonumber(get('erased', report.session))
  if not erased or erased <= exact_now - report.age then
    return false
  end
  keep('erased', report.session, args.entry_bytes, args.erased_ttl)
  forget('stream', report.id) -- its first batch may have come after the erasure
  return true
end

local function take(report, touched)
  local owner = report.owner and redis.call('HGET', key('stream', report.id), 'owner')
  if (owner and owner ~= report.owner) or voided(report) then
    return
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

function operations.write()
  drop_damaged_indexes()
  local touched = {}
  for _, report in ipairs(args.reports) do
    attempt(take, report, touched)
  end
  for name in pairs(touched) do
    attempt(keep_session, name)
  end
end

function operations.session()
  return { now, redis.call('HGETALL', key('session', args.name)) }
end

-- One slice. Returns how many records it found, and whether there may be more.
function operations.erase()
  drop_damaged_indexes()
  local found, left = 0, args.most
  if args.first then
    found = redis.call('EXISTS', key('session', args.name))
    forget('session', args.name) -- before any other write: a full server then allows the rest
    redis.call('SET', key('erased', args.name), exact_now)
    keep('erased', args.name, args.entry_bytes, args.erased_ttl)
  end
  for _, kind in ipairs({ 'stream', 'turn' }) do
    for _, name in ipairs(paired(kind, 'session', args.name, left)) do
      found, left = found + redis.call('EXISTS', key(kind, name)), left - 1
      redis.call('ZREM', key('owners', kind), pair(name, args.name))
      forget(kind, name)
    end
  end
  return { found, left == 0 and 1 or 0 }
end

-- Resumable streams. ARGV[3] to ARGV[6] are a batch's events, journal, checkpoint and request.

local function stream_fields(...)
  return unpack(redis.call('HMGET', key('stream', args.name), ...))
end

function operations.append()
  local stream, events, request = key('stream', args.name), ARGV[3], ARGV[6]
  local status, owner, batches, read_at = stream_fields('status', 'owner', 'batches', 'read_at')
  local size = tonumber(redis.call('HGET', key('sizes', 'stream'), args.name) or args.entry_bytes)
  local unread = now - (read_at or 0)
  if status == 'cancelled' then
    return { 'cancelled', unread }
  elseif not status and request == '' then
    return { 'gone', unread }
  elseif not status then
    redis.call('HSET', stream, 'v', args.format, 'owner', args.owner, 'request', request)
    batches, size = 0, size + #request
    if args.session then
      size = size + own('stream', args.name, args.session)
      attempt(keep_session, args.session)
    end
  elseif owner ~= args.owner then
    return { 'fenced', unread }
  elseif args.number > tonumber(batches) then -- Redis has gone back to an older copy
    redis.call('HSET', stream, 'status', 'broken')
    return { 'gone', unread }
  end
  if events ~= '' and args.number == tonumber(batches) then
    redis.call('HSET', stream, 'events:' .. batches, events, 'journal:' .. batches, ARGV[4], 'checkpoint', ARGV[5])
    redis.call('HSET', stream, 'batches', batches + 1, 'last_event', args.last_event)
    size = size + #events + #ARGV[4]
  end
  redis.call('HSET', stream, 'status', args.status, 'lease', now + args.lease)
  keep('stream', args.name, size, args.stream_ttl)
  return { redis.call('EXISTS', stream) == 1 and 'stored' or 'gone', unread }
end

local function batch_page(part, batches)
  local parts = {}
  for number = args.first, math.min(batches, args.first + args.most) - 1 do
    parts[#parts + 1] = redis.call('HGET', key('stream', args.name), part .. ':' .. number)
  end
  return parts
end

function operations.read()
  local status, batches, last_event, lease = stream_fields('status', 'batches', 'last_event', 'lease')
  if not status then
    return false
  end
  redis.call('HSET', key('stream', args.name), 'read_at', now)
  batches = tonumber(batches or 0)
  local events = batch_page('events', batches)
  return { events, batches, tonumber(last_event or 0), status, tonumber(lease or now) < now and 1 or 0 }
end

-- One page of the journal. The claimant asks again for the next, which also renews its lease.
function operations.claim()
  local status, owner, lease, batches = stream_fields('status', 'owner', 'lease', 'batches')
  if status ~= 'open' or (tonumber(lease) >= now and owner ~= args.owner) then
    return false
  end
  redis.call('HSET', key('stream', args.name), 'owner', args.owner, 'lease', now + args.lease)
  local request = args.first == 0 and stream_fields('request') or ''
  local checkpoint, last_event = stream_fields('checkpoint', 'last_event')
  return { request, checkpoint, batch_page('journal', batches), tonumber(last_event) }
end

function operations.cancel()
  local status, owner = stream_fields('status', 'owner')
  if not status or status == 'cancelled' then
    return 0
  end
  forget('stream', args.name)
  redis.call('HSET', key('stream', args.name), 'v', args.format, 'status', 'cancelled', 'owner', owner)
  keep('stream', args.name, args.entry_bytes, args.stream_ttl)
  return 1
end

local ok, result = attempt(operations[ARGV[1]])
if not ok then
  return redis.error_reply('DAMAGED record')
end
return result
