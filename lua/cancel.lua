-- Stops the holder of the lock, and with `req.rollback` undoes its turn.
-- req.op   the id of this call: a replay must not stop the next run
-- Status: ok, with `stopped`.
open_lock()
if find_note('by', req.op) then
  save_lock()
  return reply('ok', {stopped = true})
end
run_even_when_full()
if req.rollback then open_thread() elseif not pcall(open_thread) then thread = nil end
local stopped = cancel_successor()
if held_until() then
  cancel_turn(req.rollback)
  stopped = true
elseif lock.holder and not lock.holder.stopped then
  revoke_lapsed('cancelled')
end
save_lock()
wake_first_waiter()
return reply('ok', {stopped = stopped})
