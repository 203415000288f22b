-- Takes the lock for `req.token`, or keeps its place in the line. Also starts a further turn
-- under a lease that the token already has (`req.borrowed`).
-- req.on_busy                   enqueue, reject, interrupt or rollback
-- req.lease, req.max_hold       milliseconds
-- req.expected, req.must_exist  conditions on the thread, checked as the lock is given
-- req.request                   the record of an idempotency key
-- Status: ok, wait, busy, queue_full, stopped, moved, unknown, repeat.
open_thread()
open_lock()
local name = req.request and req.request.name
local record = live_request(name)
local queued = call('ZSCORE', QUEUE, req.token)

local function give_up(status, fields)
  if queued then
    leave_queue(req.token)
    save_lock()
    wake_first_waiter()
  end
  return reply(status, fields)
end

local function has_stored_input()
  return record and (record.stage > 0 or record.answered)
end

-- A repeat is judged by its record: the first request has moved the thread by itself.
local function unmet_condition(version)
  if has_stored_input() then return nil end
  if req.expected and req.expected ~= version and not (record and thread.request == name) then
    return give_up('moved')
  end
  if req.must_exist and version == NO_VERSION then return give_up('unknown') end
end

local mine = lock.holder and lock.holder.token == req.token
if (mine or req.borrowed or find_note('token', req.token)) and not owns_lock() then
  return give_up('stopped', {reason = why_not_owner()})
end
local first_is_running = name and not mine and (
  (held_until() and lock.holder.request == name) or (lock.successor == name and successor()))
if record and not first_is_running then
  local overtaken = has_stored_input() and thread.request ~= name
  if overtaken and not record.cancelled and record.end_at == record.result then
    record.done = true
  end
  if record.done or record.cancelled or overtaken then
    return give_up('repeat', {record = record})
  end
end

if not mine then
  local stops = req.on_busy == 'interrupt' or req.on_busy == 'rollback'
  stops = stops and not queued and not first_is_running and not record
  if stops then
    local undo = req.on_busy == 'rollback' and held_until() and rollback_floor()
    local refusal = unmet_condition(undo and thread.undo.version or current_version())
    if refusal then return refusal end
    -- A full server must refuse the caller before the running turn is harmed.
    call('HSET', LOCK, 'lock', seal('lock', lock))
    cancel_successor()
    lock.successor = name
    if held_until() then cancel_turn(req.on_busy == 'rollback') end
  end
  local first, first_ends = first_waiter()
  local holder_ends = lock.holder and lock.holder.expires > now and lock.holder.expires
  if holder_ends or (first and first ~= req.token and not stops) then
    if not (queued or stops) then
      local winding_down = not first and not held_until()
      if req.on_busy == 'reject' and not first_is_running and not winding_down then
        return reply('busy')
      end
      if call('ZCARD', QUEUE) >= req.max_queue then return reply('queue_full') end
    end
    wait_in_queue(stops)
    save_lock()
    local ahead = call('ZRANK', QUEUE, req.token)
    local retry_in = (holder_ends or first_ends) - now
    return reply('wait', {retry_in = retry_in, ahead = ahead, record = record})
  end
end

local refusal = unmet_condition(current_version())
if refusal then
  save_lock()
  return refusal
end
if not mine then
  -- The clock keeps fencing tokens rising after every trace of earlier ones is gone.
  local fence = math.max(now_us, (lock.fence or 0) + 1, (thread and thread.fence or 0) + 1)
  revoke_lapsed('lost')
  lock.fence = fence
  lock.holder = {
    token = req.token, fence = fence, since = now, host = req.host, pid = req.pid,
    limit = req.max_hold and now + req.max_hold}
  call('HSET', LOCK, 'lock', seal('lock', lock))
  leave_queue(req.token)
  if thread then
    thread.fence = fence
    call('HSET', DATA, 'thread', seal('thread', thread))
  end
end
lock.holder.turn, lock.holder.request = req.turn, name
extend_lease()
save_lock()
if thread then renew_thread(held_until()) end
return reply('ok', {fence = lock.holder.fence, record = record})
