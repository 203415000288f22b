-- The three sorted sets that find a bucket's threads: by activity, by deadline and by name.

-- The index expires with its last thread, and never while one of them has no deadline.
local function expire_index()
  local last = call('ZRANGE', EXPIRY, -1, -1, 'WITHSCORES')[2]
  if last and call('ZCARD', EXPIRY) >= call('ZCARD', RECENT) then
    last = int(last)
    call('PEXPIREAT', RECENT, last)
    call('PEXPIREAT', NAMES, last)
    call('PEXPIREAT', EXPIRY, last)
  else
    call('PERSIST', RECENT)
    call('PERSIST', NAMES)
    call('PERSIST', EXPIRY)
  end
end

local function unindex(...)
  call('ZREM', RECENT, ...)
  call('ZREM', NAMES, ...)
  call('ZREM', EXPIRY, ...)
end

local function sweep_index(limit)
  local expired = call('ZRANGEBYSCORE', EXPIRY, '-inf', '(' .. int(now), 'LIMIT', 0, limit)
  if #expired > 0 then unindex(unpack(expired)) end
end
