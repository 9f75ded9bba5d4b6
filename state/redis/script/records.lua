-- Begins the script, with what all kinds of record share: keys, indexes, expiry and eviction.
-- scripting.py joins the files of this folder into one script, so a file can use the locals of those before it.
-- The script implements every operation on one scope's records. Redis runs it atomically, so each operation is atomic.
-- KEYS[1] is the prefix of the scope's keys. It holds a hash tag, so all of them lie in one slot of a cluster.
-- KEYS[2] is never used: scripting.py says why it is declared.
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
-- Any other error, such as OOM or NOPERM, is raised again.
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

-- Lets the rest of this run write to a full server, which refuses a script's command only before its first write.
-- Deleting a key that never exists counts as one.
local function go_on_if_full()
  redis.call('UNLINK', base)
end

-- Returns a string record. It uses MGET, which treats a key of another type as missing where GET would fail.
local function get(kind, name)
  return redis.call('MGET', key(kind, name))[1]
end

-- Each kind of record has three indexes. Those of expiry times and of sizes keep the kind within the scope's limit.
-- The third pairs each record with its owners, the sessions that stored it, for as long as the record lives.
-- It holds each pair in both orders, so that it can be searched by record or by session.

local indexes = { expiry = 'zset', sizes = 'hash', owners = 'zset' }

-- Deletes a key if it has the wrong type, so that it can be started afresh.
local function drop_if_damaged(whole_key, wanted)
  local found = redis.call('TYPE', whole_key).ok
  if found ~= wanted and found ~= 'none' then
    redis.call('UNLINK', whole_key)
  end
end

local function drop_damaged_indexes(...)
  for _, kind in ipairs({ ... }) do
    for index, wanted in pairs(indexes) do
      drop_if_damaged(key(index, kind), wanted)
    end
  end
end

-- Returns what follows `prefix` and a colon in up to `most` members of a sorted set.
local function starting_with(index, prefix, most)
  local found = redis.call('ZRANGEBYLEX', index, '[' .. prefix .. ':', '(' .. prefix .. ';', 'LIMIT', 0, most)
  for n, member in ipairs(found) do
    found[n] = string.sub(member, #prefix + 2)
  end
  return found
end

-- Returns up to `most` of a record's owners if `side` is 'record', or of a session's records if it is 'session'.
local function paired(kind, side, name, most)
  return starting_with(key('owners', kind), side .. ':' .. name, most)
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

local removed = 0 -- how many records this run has deleted; work that can wait stops at `args.slice`

-- Deletes a record, and its entries in the indexes.
local function remove(kind, name)
  removed = removed + 1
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

local after_removal = {} -- by kind, a function that deletes the other records that must go with one

-- Deletes a record, and any that must go with it.
local function forget(kind, name)
  remove(kind, name)
  if after_removal[kind] then
    after_removal[kind](name)
  end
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

-- Notes a record's size.
local function charge(kind, name, size)
  local sizes = key('sizes', kind)
  local total, before = unpack(redis.call('HMGET', sizes, 'total', name))
  redis.call('HSET', sizes, 'total', (tonumber(total) or 0) + size - (tonumber(before) or 0), name, size)
end

-- Takes some expired records out of the indexes.
local function sweep(kind)
  for _, old in ipairs(redis.call('ZRANGEBYSCORE', key('expiry', kind), '-inf', now, 'LIMIT', 0, 64)) do
    if after_removal[kind] and removed >= args.slice then
      break
    end
    forget(kind, old)
  end
end

local is_needed = {} -- by kind, a function of a record's name and expiry time, which says that it must not be evicted

-- Evicts some expired records, and then the least recently used that are not needed, until their kind fits.
local function make_room(kind)
  local sizes, expiry = key('sizes', kind), key('expiry', kind)
  local passed = 0
  sweep(kind)
  while (tonumber(redis.call('HGET', sizes, 'total')) or 0) > args.limit do
    local oldest, expires = unpack(redis.call('ZRANGE', expiry, passed, passed, 'WITHSCORES'))
    if not oldest then
      if passed == 0 then -- Redis itself has evicted the index of expiry times
        redis.call('DEL', sizes)
      end
      break
    elseif is_needed[kind] and is_needed[kind](oldest, tonumber(expires)) then
      passed = passed + 1
    else
      forget(kind, oldest)
    end
  end
end

-- Notes a record's size, renews it and makes room for it. A record that is itself over the limit is deleted instead.
local function keep(kind, name, size, ttl)
  if size > args.limit then
    return forget(kind, name)
  end
  charge(kind, name, size)
  renew(kind, name, ttl)
  make_room(kind)
  renew_indexes(kind, ttl)
end
