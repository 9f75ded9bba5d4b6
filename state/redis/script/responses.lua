-- Keeps stored responses and the segments of their histories. state/responses.py explains both.
-- A segment's users are the responses whose history ends with it, and its child segments. It goes with its last user.
-- Two more indexes hold these ties, because they are still needed after a record's key has expired.

local needs = key('needs', 'segment') -- maps KIND:NAME to the segment that it uses, or to '' for a first segment
local users = key('users', 'segment') -- has the member SEGMENT:KIND:NAME for each use
local BATCH = 500 -- the most names in one command, since Lua's `unpack` has a limit

local function drop_damaged_response_indexes()
  drop_damaged_indexes('response', 'segment')
  drop_if_damaged(needs, 'hash')
  drop_if_damaged(users, 'zset')
end

-- Runs a command on a record's hash. A key of another type gives false, as if the record were missing.
local function from_hash(command, kind, name, ...)
  local ok, result = attempt(redis.call, command, key(kind, name), ...)
  return ok and result
end

-- Returns the segment that a record uses, '' if it uses none, or false if the record is unknown.
local function needed_by(kind, name)
  return redis.call('HGET', needs, kind .. ':' .. name)
end

local function link(kind, name, segment)
  redis.call('HSET', needs, kind .. ':' .. name, segment)
  if segment ~= '' then
    redis.call('ZADD', users, 0, segment .. ':' .. kind .. ':' .. name)
  end
end

-- Ends a record's use of a segment, and returns that segment, or false if it used none.
local function unlink(kind, name)
  local segment = needed_by(kind, name) or ''
  redis.call('HDEL', needs, kind .. ':' .. name)
  redis.call('ZREM', users, segment .. ':' .. kind .. ':' .. name)
  return segment ~= '' and segment
end

-- Deletes a segment if it has no users, and then does the same for its parent.
local function release(segment)
  while segment and #starting_with(users, segment, 1) == 0 do
    remove('segment', segment)
    segment = unlink('segment', segment)
  end
end

function after_removal.response(name)
  release(unlink('response', name))
end

-- An evicted segment has no children, since they are evicted first. It takes a slice of its responses with it.
-- Any others stay, with no history, until their own turn comes.
function after_removal.segment(name)
  for _, response in ipairs(starting_with(users, name .. ':response', args.slice)) do
    forget('response', response)
  end
  release(unlink('segment', name))
end

-- A running response is needed, unless it has gone unused for so long that its proxy must be lost. The one that the
-- operation is about gives way if it is new, and stays if it is being finished.
function is_needed.response(name, expires)
  if name == args.name then
    return ARGV[1] == 'finish_response'
  end
  return from_hash('HGET', 'response', name, 'running') == '1' and expires - args.ttl > now - args.running_ttl
end

-- A segment is needed if one of its responses is. So is one that still has a child, as that was passed over first.
function is_needed.segment(name)
  for _, response in ipairs(starting_with(users, name .. ':response', args.slice)) do
    local expires = redis.call('ZSCORE', key('expiry', 'response'), response)
    if is_needed.response(response, tonumber(expires) or 0) then
      return true
    end
  end
  local child = starting_with(users, name .. ':segment', 1)[1]
  return child and redis.call('ZSCORE', key('expiry', 'segment'), child)
end

local visited = {} -- the segments that `chain_of` has met, unless they proved whole

-- Returns the names of a segment and its ancestors, newest first, or nil if any is missing or damaged.
-- It meets a broken chain's segments once in a run, so asking about each of them is cheap, and a cycle ends.
local function chain_of(segment)
  local chain = {}
  while segment ~= '' do
    local parent = segment and not visited[segment] and needed_by('segment', segment)
    if not parent or from_hash('HEXISTS', 'segment', segment, 'items') ~= 1 then
      return nil
    end
    visited[segment] = true
    chain[#chain + 1] = segment
    segment = parent
  end
  visited = {}
  return chain
end

-- Returns what the segments of a chain are charged.
local function chain_size(chain)
  local total, sizes = 0, key('sizes', 'segment')
  for first = 1, #chain, BATCH do
    for _, size in ipairs(redis.call('HMGET', sizes, unpack(chain, first, math.min(#chain, first + BATCH - 1)))) do
      total = total + (tonumber(size) or 0)
    end
  end
  return total
end

-- Restarts the lives of some records, and makes them the last to be evicted, in the order given.
-- Each gets an expiry time in the index that is a fraction of a millisecond after all the others.
local function renew_in_order(kind, names)
  local expiry, ttl, batch = key('expiry', kind), string.format('%d', args.ttl), {}
  local latest = math.max(now + args.ttl, tonumber(redis.call('ZRANGE', expiry, -1, -1, 'WITHSCORES')[2]) or 0)
  for n, name in ipairs(names) do
    redis.call('PEXPIRE', key(kind, name), ttl)
    batch[#batch + 1] = latest + n / 1024
    batch[#batch + 1] = name
    if n % BATCH == 0 or n == #names then
      redis.call('ZADD', expiry, unpack(batch))
      batch = {}
    end
  end
  renew_indexes(kind, ttl)
end

-- Renews the response that the operation is about, and then its chain, so that each outlives its users.
local function renew_response(chain)
  renew_in_order('response', { args.name })
  renew_in_order('segment', chain or {})
  redis.call('PEXPIRE', needs, args.ttl)
  redis.call('PEXPIRE', users, args.ttl)
end

-- Returns the position of the last of these segments that has a whole chain, counted from 0, or -1.
function operations.longest_known()
  drop_damaged_response_indexes()
  for n = #args.names, 1, -1 do
    if chain_of(args.names[n]) then
      return n - 1
    end
  end
  return -1
end

-- Stores the new segment. If it replaces one with a broken chain, it keeps that one's users.
local function add_segment(items)
  drop_if_damaged(key('segment', args.segment), 'hash')
  redis.call('HSET', key('segment', args.segment), 'v', args.format, 'items', items)
  charge('segment', args.segment, args.entry_bytes + #items)
  local former_parent = unlink('segment', args.segment)
  link('segment', args.segment, args.parent)
  release(former_parent)
end

-- Stores a response, once, and returns whether it is stored. ARGV[3] is its record, and ARGV[4] its segment's items.
function operations.add_response()
  local record, items = ARGV[3], ARGV[4]
  drop_damaged_indexes('session', 'erased')
  drop_damaged_response_indexes()
  if erased_since(args.session, args.age) then
    return 0
  elseif from_hash('HEXISTS', 'response', args.name, 'record') == 1 then
    return 1
  elseif needed_by('response', args.name) or redis.call('EXISTS', key('response', args.name)) == 1 then
    forget('response', args.name) -- it has expired or is damaged
  end
  local size = args.entry_bytes + #record + (args.session and args.owned_bytes or 0)
  if size > args.limit then
    return 0
  end
  local chain = chain_of(args.segment)
  if not chain then
    chain = chain_of(args.parent)
    if not chain or chain_size(chain) + args.entry_bytes + #items > args.limit then
      return 0
    end
    add_segment(items)
    table.insert(chain, 1, args.segment)
  end
  redis.call('HSET', key('response', args.name), 'v', args.format, 'record', record, 'running', args.running)
  link('response', args.name, args.segment)
  own('response', args.name, args.session)
  charge('response', args.name, size)
  renew_response(chain)
  make_room('response')
  make_room('segment')
  if args.session then
    attempt(keep_session, args.session)
  end
  return redis.call('EXISTS', key('response', args.name))
end

-- Replaces a running response's record with ARGV[3], and returns whether it did.
-- It notes the call's id, so that a call that is sent again gets the same answer.
function operations.finish_response()
  drop_damaged_response_indexes()
  local running, call = unpack(from_hash('HMGET', 'response', args.name, 'running', 'finished_by') or {})
  if running ~= '1' then
    return call == args.call and 1 or 0
  end
  local size = args.entry_bytes + #ARGV[3] + own('response', args.name)
  if size > args.limit then
    forget('response', args.name)
    return 0
  end
  redis.call('HSET', key('response', args.name), 'record', ARGV[3], 'running', 0, 'finished_by', args.call)
  charge('response', args.name, size)
  renew_response(chain_of(needed_by('response', args.name)))
  make_room('response')
  return 1
end

-- Returns the items of the first of these segments, until they fill a page. A missing segment gives false.
local function items_page(names)
  local page, size = {}, 0
  for n, name in ipairs(names) do
    page[n] = from_hash('HGET', 'segment', name, 'items')
    size = size + #(page[n] or '')
    if size >= args.page_bytes then
      break
    end
  end
  return page
end

-- Renews a response, and returns its record and whether it is running. If its history is asked for, it adds the first
-- page of that, newest first, and the names of the remaining segments.
function operations.get_response()
  drop_damaged_response_indexes()
  local record, running = unpack(from_hash('HMGET', 'response', args.name, 'record', 'running') or {})
  local chain = record and chain_of(needed_by('response', args.name))
  if not record or (args.history and not chain) then
    return false
  end
  renew_response(chain)
  local wanted = args.history and chain or {}
  local page, remaining = items_page(wanted), {}
  for n = #page + 1, #wanted do
    remaining[#remaining + 1] = wanted[n]
  end
  return { record, running == '1' and 1 or 0, page, remaining }
end

-- Returns a response's record, and renews the response alone.
function operations.get_record()
  drop_damaged_response_indexes()
  local record = from_hash('HGET', 'response', args.name, 'record')
  if record then
    renew_response({})
  end
  return record or false
end

-- Returns a further page of a history.
function operations.get_segments()
  return items_page(args.names)
end

function operations.delete_response()
  drop_damaged_response_indexes()
  local found = redis.call('EXISTS', key('response', args.name))
  forget('response', args.name)
  return found
end
