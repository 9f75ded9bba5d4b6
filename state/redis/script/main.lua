-- Ends the script. It adds the operations that belong to no one kind of record, and runs the one that was asked for.

-- Checks that the server can do our work. It writes, because a replica or a full server would still answer a read.
function operations.check()
  redis.call('SET', base, args.format, 'EX', 10)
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
    forget('session', args.name) -- a full server allows a script's later writes if its first is a deletion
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

local ok, result = attempt(operations[ARGV[1]])
if not ok then
  return redis.error_reply('DAMAGED record')
end
return result
