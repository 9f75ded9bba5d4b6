-- Keeps resumable streams.

-- Returns the named fields of the stream that the operation is about.
local function stream_fields(...)
  return unpack(redis.call('HMGET', key('stream', args.name), ...))
end

-- Whether a stream is open, or has a reader who has not come back since its last batch.
local function in_use(name, expires)
  local ok, fields = attempt(redis.call, 'HMGET', key('stream', name), 'status', 'read_at')
  local read_at = ok and tonumber(fields[2]) or 0
  return ok and (fields[1] == 'open' or (read_at > now - args.reader_ttl and read_at <= expires - args.stream_ttl))
end

-- Makes room for a new stream by evicting the oldest of those that are not in use, and returns whether it could.
-- If they would not be enough, it evicts none.
local function admit(size)
  local sizes, expiry, spare, first = key('sizes', 'stream'), key('expiry', 'stream'), {}, 0
  sweep('stream')
  if redis.call('EXISTS', expiry) == 0 then -- Redis itself may have evicted that index
    redis.call('DEL', sizes)
  end
  local excess = (tonumber(redis.call('HGET', sizes, 'total')) or 0) + size - args.limit
  while excess > 0 do
    local name, expires = unpack(redis.call('ZRANGE', expiry, first, first, 'WITHSCORES'))
    if not name then
      return false
    elseif not in_use(name, tonumber(expires)) then
      spare[#spare + 1] = name
      excess = excess - (tonumber(redis.call('HGET', sizes, name)) or 0)
    end
    first = first + 1
  end
  for _, name in ipairs(spare) do
    forget('stream', name)
  end
  return true
end

-- Notes the size of the stream that the operation is about, and renews it. This evicts nothing.
local function keep_stream(size)
  charge('stream', args.name, size)
  renew('stream', args.name, args.stream_ttl)
  renew_indexes('stream', args.stream_ttl)
end

-- Adds a batch to a stream, once, and renews its owner's lease. Returns a verdict and the time since the last read.
local function append(events, journal, checkpoint, request)
  local stream = key('stream', args.name)
  local status, owner, batches, read_at = stream_fields('status', 'owner', 'batches', 'read_at')
  local size = tonumber(redis.call('HGET', key('sizes', 'stream'), args.name) or args.entry_bytes)
  local unread = now - (read_at or 0)
  if status then -- a full server refuses only new streams
    go_on_if_full()
  end
  if status == 'cancelled' then
    return { 'cancelled', unread }
  elseif not status and request == '' then
    return { 'gone', unread }
  elseif not status then
    -- This comes before the evictions, because a full server refuses only a script's first write.
    redis.call('HSET', stream, 'v', args.format)
    forget('stream', args.name) -- it may have expired
    batches, size = 0, args.entry_bytes + #request
    local whole = size + #events + #journal + (args.session and args.owned_bytes or 0)
    if whole > args.limit then
      return { 'too_large', unread }
    elseif not admit(whole) then
      return { 'full', unread }
    end
    redis.call('HSET', stream, 'v', args.format, 'owner', args.owner, 'request', request)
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
    redis.call('HSET', stream, 'events:' .. batches, events, 'journal:' .. batches, journal, 'checkpoint', checkpoint)
    redis.call('HSET', stream, 'batches', batches + 1, 'last_event', args.last_event)
    size = size + #events + #journal
  end
  if size > args.limit then
    forget('stream', args.name)
    return { 'too_large', unread }
  end
  redis.call('HSET', stream, 'status', args.status, 'lease', now + args.lease)
  keep_stream(size)
  return { 'stored', unread }
end

-- ARGV[3] to ARGV[6] are the batch's SSE events, journal, checkpoint and request.
function operations.append()
  return append(unpack(ARGV, 3, 6))
end

-- Adds a batch to each of several streams that exist already. Each batch has its first three parts in ARGV.
-- Returns the receipts as JSON, which is quicker to read than nested replies. A damaged stream has false for one.
function operations.append_each()
  local receipts = {}
  for n, batch in ipairs(args.batches) do
    args.name, args.owner, args.number, args.last_event, args.status, args.lease = unpack(batch)
    local ok, receipt = attempt(append, ARGV[3 * n], ARGV[3 * n + 1], ARGV[3 * n + 2], '')
    receipts[n] = ok and receipt
  end
  return cjson.encode(receipts)
end

-- Deletes a stream for its owner, who has a batch that is too large to send. A mark of cancellation stays.
function operations.drop()
  local status, owner = stream_fields('status', 'owner')
  if owner == args.owner and status ~= 'cancelled' then
    forget('stream', args.name)
  end
end

-- Returns the 'events' or the 'journal' part of each batch in the page that was asked for.
local function batch_page(part, batches)
  local parts, size = {}, 0
  for number = args.first, math.min(batches, args.first + args.most) - 1 do
    parts[#parts + 1] = redis.call('HGET', key('stream', args.name), part .. ':' .. number)
    size = size + #parts[#parts]
    if size >= args.page_bytes then
      break
    end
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
  return { request, checkpoint, batch_page('journal', batches), tonumber(last_event), tonumber(batches) }
end

-- Replaces a stream with a mark that it was cancelled, which its owner finds with its next batch.
function operations.cancel()
  local status, owner = stream_fields('status', 'owner')
  if not status or status == 'cancelled' then
    return 0
  end
  forget('stream', args.name)
  redis.call('HSET', key('stream', args.name), 'v', args.format, 'status', 'cancelled', 'owner', owner)
  keep_stream(args.entry_bytes)
  return 1
end
