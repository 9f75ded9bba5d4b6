-- Counts a caller's open requests across processes. KEYS[1] is the prefix of the caller's one key, a hash with a field
-- for each process that holds any: the time at which its lease ends, a space, and its count.

-- Notes what one process holds, and returns how many of the slots that it wants fit within the limit.
-- Fields whose lease has ended, or that do not parse, are dropped.
function operations.settle()
  local ledger = base .. 'open'
  drop_if_damaged(ledger, 'hash')
  local own_field, others = 'process:' .. args.process, 0
  local flat = redis.call('HGETALL', ledger)
  for n = 1, #flat, 2 do
    if flat[n] ~= own_field and string.sub(flat[n], 1, 8) == 'process:' then
      local ends, count = string.match(flat[n + 1], '^(%d+) (%d+)$')
      if ends and tonumber(ends) > now then
        others = others + tonumber(count)
      else
        redis.call('HDEL', ledger, flat[n])
      end
    end
  end
  local granted = math.max(0, math.min(args.wanted, args.limit - others - args.held))
  if args.held + granted > 0 then
    local lease = string.format('%.0f %.0f', now + args.lease, args.held + granted)
    redis.call('HSET', ledger, 'v', args.format, own_field, lease)
    redis.call('PEXPIRE', ledger, args.lease)
  else
    redis.call('HDEL', ledger, own_field)
  end
  return granted
end
