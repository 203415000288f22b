-- Ends the turn of `req.token` and gives up its lock, or its place in the line.
-- req.borrowed   end the turn only: the lease is an outer block's
-- req.unsure     a request for the lock may still be on its way: refuse it when it comes
-- req.acked      the highest revision that the turn was told of
-- req.finished   the turn ran to its end, which completes `req.request`
-- Status: ok, with the `reason` if the holder had been stopped, and the namespaces that are
-- due for trimming now that the turn cannot be rolled back.
local REPLAY_WINDOW = 60000

open_lock()
run_even_when_full()
-- A damaged thread must not keep its lock. Its next read reports the damage.
if not pcall(open_thread) then thread = nil end
local holder, result = lock.holder, {untrimmed = {}}
local mine = holder and holder.token == req.token
local is_behind = req.acked > (thread and thread.rev or 0)
if req.finished and is_behind and not lock.deleted then result.reason = 'vanished' end

if mine and not holder.stopped and thread then
  local completes = req.finished and not is_behind and req.request
  if completes then
    update_request(function(record)
      record.done, record.result = true, record.result or thread.head
    end)
  end
  local had_undo = thread.undo
  if had_undo then
    for _, member in ipairs(req.keep_last and members('!n', -1) or {}) do
      local ns = string.sub(member, 3)
      if trim(ns, req.keep_last) then table.insert(result.untrimmed, ns) end
    end
    if req.keep_last then result.untidy = trim_finished_subgraphs() or nil end
    remove_members('!')
    thread.undo = nil
    result.untidy = collect(4 * PAGE) or result.untidy
  end
  if completes or had_undo then save_thread() end
end

if mine and req.borrowed then
  holder.turn, holder.request = nil, nil
elseif mine then
  lock.holder = nil
end
local note = find_note('token', req.token)
if note then
  result.reason = note.reason
  local replays_end = now + math.min(REPLAY_WINDOW, horizon())
  if not req.borrowed then note.ends = math.min(note.ends, replays_end) end
elseif req.unsure and not mine and not req.borrowed then
  add_note(req.token, 'lost', now + req.lease)
end
leave_queue(req.token)
save_lock()
if mine and thread then renew_thread(held_until()) end
wake_first_waiter()
return reply('ok', result)
