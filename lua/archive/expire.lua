-- Acts on an entry of DEADLINES that is due. If its thread has expired, the objects are doomed and
-- the stub goes.
-- uses: archive
open_thread_if_usable(true)
run_even_when_full()
local deadline = tonumber(call('ZSCORE', DEADLINES, args.entry))
if not deadline or deadline > now then return reply('ok') end
call('ZREM', DEADLINES, args.entry)
if thread and thread.objects and deadline_entry(thread) == args.entry then
  note_deadline()
  return reply('ok')
end
-- A thread that is damaged or evicted has not expired, if a write has moved its deadline.
local later = thread_fault and tonumber(call('ZSCORE', EXPIRY, args.id))
if later and later > now then
  call('ZADD', DEADLINES, int(later), args.entry)
  return reply('ok')
end

if string.find(args.entry, '^e') then
  local created = tonumber(string.sub(args.entry, 2, CREATED_DIGITS + 1), 16)
  call('ZADD', PURGES, 0, purge_of('d', object_id(created, now_us)))
end
local written = read_score(tonumber(call('ZSCORE', RECENT, args.id) or 0)) / TICKS_PER_MS
local is_in_redis = call('EXISTS', ORDER) == 1 or call('HEXISTS', DATA, 'thread') == 1
if not (thread or is_in_redis) and written < deadline then remove_thread() end
return reply('ok')
