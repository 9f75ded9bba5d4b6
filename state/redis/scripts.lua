-- Implements every operation on one scope's records. Redis runs a script atomically, so each operation is atomic.
-- KEYS[1] is the prefix of the scope's keys. It holds a hash tag, so all of them lie in one slot of a cluster.
-- ARGV[1] is the operation's name, and ARGV[2] is its arguments as JSON. All times are in milliseconds.
-- state/local follows the same rules, and tests/state/test_stores_agree.py compares the two.

local base, args = KEYS[1], cjson.decode(ARGV[2])
local clock = redis.call('TIME')
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)
local exact_now = clock[1] * 1000 + clock[2] / 1000
local operations = {}

local function key(kind, name)
  return base .. kind .. ':' .. name
end

-- Runs an action as pcall does, but catches only the errors that damaged data causes.
-- Any other error, such as OOM or NOPERM, is raised again, and the proxy treats it as an outage.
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

-- Returns a string record. It uses MGET, which treats a key of another type as missing where GET would fail.
local function get(kind, name)
  return redis.call('MGET', key(kind, name))[1]
end

-- Each kind of record has three indexes. Those of expiry times and of sizes keep the kind within the scope's limit.
-- The third pairs each record with its owners, the sessions that stored it, for as long as the record lives.
-- It holds each pair in both orders, so that it can be searched by record or by session.

local indexes = { expiry = 'zset', sizes = 'hash', owners = 'zset' }

-- Deletes any index whose key has the wrong type, so that it can be started afresh.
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

-- Returns up to `most` of a record's owners if `side` is 'record', or of a session's records if it is 'session'.
local function paired(kind, side, name, most)
  local prefix = side .. ':' .. name
  local first, beyond = '[' .. prefix .. ':', '(' .. prefix .. ';'
  local found = redis.call('ZRANGEBYLEX', key('owners', kind), first, beyond, 'LIMIT', 0, most)
  for n, member in ipairs(found) do
    found[n] = string.sub(member, #prefix + 2)
  end
  return found
end

-- Returns the two members of the owners' index that tie a record to a session.
local function pair(name, session)
  return 'record:' .. name .. ':' .. session, 'session:' .. session .. ':' .. name
end

-- Adds a session to a record's owners, if there is room. Returns what all its owners add to the record's size.
local function own(kind, name, session)
  local count = #paired(kind, 'record', name, args.max_owners)
  if session and count < args.max_owners then
    local one, other = pair(name, session)
    count = count + math.min(redis.call('ZADD', key('owners', kind), 0, one, 0, other), 1)
  end
  return count * args.owned_bytes
end

-- Removes all of a record's owners.
local function disown(kind, name)
  for _, session in ipairs(paired(kind, 'record', name, -1)) do
    redis.call('ZREM', key('owners', kind), pair(name, session))
  end
end

-- Deletes a record, and its entries in the indexes.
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

-- Restarts a record's life, which also makes it the last to be evicted.
local function renew(kind, name, ttl)
  redis.call('PEXPIRE', key(kind, name), ttl)
  redis.call('ZADD', key('expiry', kind), now + ttl, name)
end

local function renew_indexes(kind, ttl)
  for index in pairs(indexes) do
    redis.call('PEXPIRE', key(index, kind), ttl)
  end
end

-- Notes a record's size and renews it, then evicts expired and least recently used records until its kind fits.
-- A record that is itself over the limit is deleted instead.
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
    if not oldest then -- Redis itself has evicted the index of expiry times
      redis.call('DEL', sizes)
      break
    end
    forget(kind, oldest)
  end
  renew_indexes(kind, ttl)
end

-- Checks that the server can do our work. It writes, because a replica or a full server would still answer a read.
function operations.check()
  redis.call('SET', base, args.format, 'EX', 10)
end

-- Turns and sessions.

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

-- Returns each turn's record, or false if it has none, and renews those that it finds.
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

-- Whether the report's session was erased after its request began. If so, the erasure is remembered for longer,
-- and the request's stream is deleted. A report gives its request's age, so that the proxies' clocks play no part.
local function voided(report)
  local erased = report.session and tonumber(get('erased', report.session))
  if not erased or erased <= exact_now - report.age then
    return false
  end
  keep('erased', report.session, args.entry_bytes, args.erased_ttl)
  forget('stream', report.id) -- its first batch may have come after the erasure
  return true
end

-- Applies one report, unless its stream was taken over or its session erased. Adds its session to `touched`.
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

-- Applies a batch of reports. A damaged record costs only the report that meets it.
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

-- Returns the server's time and a session's fields. The caller needs the time to tell the age of live reports.
function operations.session()
  return { now, redis.call('HGETALL', key('session', args.name)) }
end

-- Erases one slice of a session's records, and the session itself with the first slice.
-- Returns how many records it found, and whether there may be more.
function operations.erase()
  drop_damaged_indexes()
  local found, left = 0, args.most
  if args.first then
    found = redis.call('EXISTS', key('session', args.name))
    forget('session', args.name) -- a full server allows a script's later writes if its first is a deletion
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

-- Resumable streams. ARGV[3] to ARGV[6] are a batch's SSE events, journal, checkpoint and request.

-- Returns the named fields of the stream that the operation is about.
local function stream_fields(...)
  return unpack(redis.call('HMGET', key('stream', args.name), ...))
end

-- Adds a batch to a stream, once, and renews its owner's lease. Returns a verdict and the time since the last read.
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

-- Returns the 'events' or the 'journal' part of each batch in the page that was asked for.
local function batch_page(part, batches)
  local parts = {}
  for number = args.first, math.min(batches, args.first + args.most) - 1 do
    parts[#parts + 1] = redis.call('HGET', key('stream', args.name), part .. ':' .. number)
  end
  return parts
end

-- Returns a page of SSE events with the stream's state, and notes that the stream has a reader.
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

-- Gives an open stream whose lease has run out to a new owner, and returns one page of its journal.
-- The new owner asks again for each further page, which also renews its lease.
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

-- Replaces a stream with a mark that it was cancelled, which its owner finds with its next batch.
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
