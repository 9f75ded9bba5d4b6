-- Ends the script. It adds the operations that belong to no one kind of record, and runs the one that was asked for.

-- Checks that the server can do our work. It writes, because a replica or a full server would still answer a read.
-- It may be given any key or prefix, to check the node that has it, and leaves only its own key behind.
function operations.check()
  if string.sub(base, -6) == ':check' then
    redis.call('SET', base, args.format, 'EX', 10)
  elseif redis.call('SET', base, args.format, 'NX') then
    redis.call('UNLINK', base)
  end
end

-- Returns the proxies' shared secret and renews it. KEYS[1] is its whole key, and ARGV[3] is the offer.
function operations.secret()
  drop_if_damaged(base, 'hash')
  local secret = redis.call('HGET', base, 'secret')
  if not secret then
    secret = ARGV[3]
    redis.call('HSET', base, 'v', args.format, 'secret', secret)
  end
  redis.call('PEXPIRE', base, args.ttl)
  return secret
end

-- Erases one slice of a session's records, and the session itself with the first slice.
-- Returns how many records it found, and whether there may be more. Segments go with their responses.
function operations.erase()
  drop_damaged_indexes('turn', 'session', 'stream', 'erased')
  drop_damaged_response_indexes()
  local found = 0
  if args.first then
    found = redis.call('EXISTS', key('session', args.name))
    forget('session', args.name)
    redis.call('SET', key('erased', args.name), exact_now)
    keep('erased', args.name, args.entry_bytes, args.erased_ttl)
  end
  for _, kind in ipairs({ 'stream', 'turn', 'response' }) do
    for _, name in ipairs(paired(kind, 'session', args.name, args.slice)) do
      found = found + redis.call('EXISTS', key(kind, name))
      redis.call('ZREM', key('owners', kind), pair(name, args.name))
      forget(kind, name)
      if removed >= args.slice then
        return { found, 1 }
      end
    end
  end
  return { found, 0 }
end

-- These operations read, delete, count or end records, so they run on a full server too. They add a few bytes at most,
-- apart from the record of a response that was already running.
local while_full = {
  recall = true, read = true, claim = true, get_response = true, get_record = true, finish_response = true,
  erase = true, cancel = true, drop = true, delete_response = true, settle = true,
}
if while_full[ARGV[1]] then
  go_on_if_full()
end

local ok, result = attempt(operations[ARGV[1]])
if not ok then
  return redis.error_reply('DAMAGED record')
end
return result
