-- Deletes a thread, damaged or not, and stops the holder of its lock unless that is the caller.
-- req.version   delete only if the thread is unlocked, unpinned and still at this version
-- req.op        marks the delete, for a replay and for runs that had found no thread
-- Status: ok (with `existed`), moved.
if not pcall(open_lock) then lock = {} end
if lock.deleted and lock.deleted.op == req.op then
  call('HSET', LOCK, 'lock', seal('lock', lock))
  return reply('ok', {existed = lock.deleted.existed})
end
if req.version then
  open_thread()
  local is_spared = held_until() or (thread and thread.pinned)
  if is_spared or current_version() ~= req.version then return reply('moved') end
end

local existed = call('EXISTS', DATA, ORDER) > 0
run_even_when_full()
remove_thread()
if lock.holder and not lock.holder.stopped and not owns_lock() then stop_holder('deleted') end
lock.deleted = {op = req.op, existed = existed, ends = now + horizon()}
save_lock()
return reply('ok', {existed = existed})
