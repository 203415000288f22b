-- Builds a thread from pages in KEYS[8] and KEYS[9], then puts it in place in one step.
-- req.page        its number, from 1; ARGV[2...] are its fields, `req.members` its members
-- req.commit      the number of pages sent: make them the thread
-- req.overwrite   replace an existing thread; with `req.version`, only one at that version
-- req.as_new      leave the source's age, retention and idempotency records behind;
--                 a thread that is replaced keeps its own age and retention
-- req.discard     throw the pages away
-- Status: ok, exists, busy, incomplete, invalid.
local STAGED_DATA, STAGED_ORDER = KEYS[8], KEYS[9]

if req.discard then
  call('UNLINK', STAGED_DATA, STAGED_ORDER)
  return reply('ok')
end

local pages = tonumber(call('HGET', STAGED_DATA, 'pages') or 0)
if req.page then
  if pages < req.page - 1 then return reply('incomplete') end
  call('HSET', STAGED_DATA, 'pages', math.max(pages, req.page))
  for position = 2, #ARGV, 2 do call('HSET', STAGED_DATA, ARGV[position], ARGV[position + 1]) end
  call('ZADD', STAGED_ORDER, 0, '')
  for _, member in ipairs(req.members) do call('ZADD', STAGED_ORDER, 0, member) end
  call('PEXPIRE', STAGED_DATA, req.patience)
  call('PEXPIRE', STAGED_ORDER, req.patience)
  return reply('ok')
end

open_lock()
local readable = pcall(open_thread)
if readable and thread and thread.restored_by == req.op then
  call('HSET', DATA, 'format', FORMAT)
  return reply('ok')
end
if (thread or not readable) and not req.overwrite then return reply('exists') end
if req.version and current_version() ~= req.version then return reply('exists') end
if held_until() and not owns_lock() then return reply('busy') end
if pages ~= req.commit then return reply('incomplete') end
local staged = call('HMGET', STAGED_DATA, 'format', 'thread')
if (tonumber(staged[1]) or 0) > tonumber(FORMAT) then
  error('REDIS_SAVER_FORMAT ' .. int(tonumber(staged[1])) .. ';')
end
local valid, source = pcall(unseal, 'thread', staged[2])
if not valid or staged[1] ~= FORMAT or call('HLEN', STAGED_DATA) - 1 ~= source.fields
  or call('ZCARD', STAGED_ORDER) ~= source.members then
  return reply('invalid')
end

local replaced = thread or {}
call('UNLINK', DATA, ORDER)
call('RENAME', STAGED_DATA, DATA)
call('RENAME', STAGED_ORDER, ORDER)
call('HDEL', DATA, 'pages')
remove_members('!')
if lock.holder and not owns_lock() then
  revoke_lapsed('lost')
  save_lock()
end
thread = source
thread.rev = thread.rev + 1
thread.writer, thread.restored_by = req.op, req.op
thread.version = req.op .. '.' .. int(thread.rev)
thread.undo, thread.finals, thread.last_put = nil, nil, nil
thread.fence, thread.ttl = math.max(replaced.fence or 0, thread.fence or 0), req.ttl
thread.updated = math.floor(now_us / 10)
if req.as_new then
  thread.created, thread.request = replaced.created or now, nil
  thread.pinned, thread.own_ttl = replaced.pinned, replaced.own_ttl
  for _, member in ipairs(members('=', -1)) do forget_request(key_of(member)) end
end
sweep_index(16)
save_thread()
renew_thread(held_until())
return reply('ok')
