-- Gives a thread its own TTL (`req.own_ttl`, 0 to take it away), or pins it (`req.pinned`).
-- Status: ok, unknown.
open_thread()
if not thread then return reply('unknown') end
open_lock()
run_even_when_full()
if req.own_ttl then
  thread.own_ttl = req.own_ttl > 0 and req.own_ttl or nil
else
  thread.pinned = req.pinned or nil
end
save_thread()
renew_thread(held_until())
return reply('ok')
