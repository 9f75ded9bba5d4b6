-- Every operation on one scope's records, each atomic. Their keys share a hash tag, and so a cluster slot.
-- KEYS[1] is the prefix of those keys. ARGV is the operation's name, then its arguments as JSON.

local base, args = KEYS[1], cjson.decode(ARGV[2])
local clock = redis.call('TIME')
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)
local operations = {}

local function key(kind, name)
  return base .. kind .. ':' .. name
end

-- Each kind of record has an index of expiry times and one of sizes, which keep it within its bound.

local function forget(kind, name)
  local sizes = key('sizes', kind)
  local size = redis.call('HGET', sizes, name)
  if size then
    redis.call('HINCRBY', sizes, 'total', 0 - size)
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
  redis.call('PEXPIRE', key('expiry', kind), ttl)
  redis.call('PEXPIRE', key('sizes', kind), ttl)
end

local function keep(kind, name, size, ttl)
  if size > args.limit then
    return forget(kind, name)
  end
  local sizes, expiry = key('sizes', kind), key('expiry', kind)
  redis.call('HINCRBY', sizes, 'total', size - (redis.call('HGET', sizes, name) or 0))
  redis.call('HSET', sizes, name, size)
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

-- Turns and sessions.

local function keep_session(name)
  local session = key('session', name)
  redis.call('HSET', session, 'v', args.format)
  keep('session', name, args.session_bytes + args.owned_bytes * redis.call('HLEN', session), args.ttl)
end

local function remember(turn, record)
  local old = redis.call('GET', key('turn', turn))
  if old and old ~= record then
    record = args.ambiguous
  end
  redis.call('SET', key('turn', turn), record)
  keep('turn', turn, args.entry_bytes + #record, args.ttl)
end

function operations.recall()
  local found = {}
  for n, turn in ipairs(args.turns) do
    found[n] = redis.call('GET', key('turn', turn))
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
  if not report.counts then
    redis.call('HSET', session, 'live:' .. report.id, now .. ' ' .. report.status)
  elseif report.number > tonumber(redis.call('HGET', session, writer) or 0) then
    redis.call('HSET', session, writer, report.number)
    redis.call('HDEL', session, 'live:' .. report.id)
    for name, count in pairs(first_ending(report) and report.counts or {}) do
      redis.call('HINCRBY', session, name, count)
    end
  end
  for turn in pairs(report.thoughts) do
    redis.call('HSET', session, 'owns:turn:' .. turn, 1)
  end
end

function operations.write()
  local touched = {}
  for _, report in ipairs(args.reports) do
    local owner = report.owner and redis.call('HGET', key('stream', report.id), 'owner')
    if not owner or owner == report.owner then
      for turn, record in pairs(report.thoughts) do
        remember(turn, record)
      end
      if report.session then
        report_to_session(report)
        touched[report.session] = true
      end
    end
  end
  for name in pairs(touched) do
    keep_session(name)
  end
end

function operations.session()
  return { now, redis.call('HGETALL', key('session', args.name)) }
end

function operations.erase()
  local fields = redis.call('HKEYS', key('session', args.name))
  for _, field in ipairs(fields) do
    local kind, name = string.match(field, '^owns:(%l+):(.+)$')
    if kind then
      forget(kind, name)
    end
  end
  forget('session', args.name)
  return #fields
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
      redis.call('HSET', key('session', args.session), 'owns:stream:' .. args.name, 1)
      keep_session(args.session)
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

local function batch_parts(part, first, last)
  local parts = {}
  for number = first, last do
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
  local events = batch_parts('events', args.first, math.min(batches, args.first + args.most) - 1)
  return { events, batches, tonumber(last_event or 0), status, tonumber(lease or now) < now and 1 or 0 }
end

function operations.claim()
  local status, owner, lease, batches = stream_fields('status', 'owner', 'lease', 'batches')
  if status ~= 'open' or (tonumber(lease) >= now and owner ~= args.owner) then
    return false
  end
  redis.call('HSET', key('stream', args.name), 'owner', args.owner, 'lease', now + args.lease)
  local request, checkpoint, last_event = stream_fields('request', 'checkpoint', 'last_event')
  return { request, checkpoint, batch_parts('journal', 0, batches - 1), tonumber(last_event) }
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

return operations[ARGV[1]]()
