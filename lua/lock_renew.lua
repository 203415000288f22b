-- Extends the lease of `req.token` by `req.lease`, and the thread's life with it.
-- Status: ok, stopped.
open_lock()
if not owns_lock() then return reply('stopped', {reason = why_not_owner()}) end
open_thread()
run_even_when_full()
extend_lease()
save_lock()
if thread then renew_thread(held_until()) end
return reply('ok')
