-- One bounded step of removing checkpoints. It neither moves the version nor renews the TTL.
-- req.keep        keep this many in each namespace, from namespace `req.from` on (or in `req.ns`)
-- req.subgraphs   also remove the subgraph checkpoints of removed checkpoints
-- req.keys        remove these checkpoints instead; this does move the version
-- With none of these it only frees what earlier scripts left.
-- Status: ok (with `more`, and the next `from`), busy.
open_thread()
if not thread then return reply('ok') end
open_lock()
run_even_when_full()
local floor = rollback_floor()

-- What a running turn would roll back to stays, as well as the turn's own newest.
local function trim_namespace(ns)
  if not floor then return trim(ns, req.keep) end
  return trim(ns, req.keep, floor) or (not req.ns and trim(ns, req.keep, 0, floor))
end

local from, more = req.from, false
if req.keys then
  if held_until() and not owns_lock() then return reply('busy') end
  for _, key in ipairs(req.keys) do
    local record = load(key)
    if record and not record.hidden then hide(record.place .. key) end
  end
  thread.rev = thread.rev + 1
  thread.writer, thread.version = req.op, req.op .. '.' .. int(thread.rev)
  thread.request = nil
  find_head()
  index_thread(held_until())
elseif req.ns then
  more = trim_namespace(req.ns)
elseif from then
  local budget = thread.checkpoints - PAGE
  for _ = 1, PAGE do
    local member = call('ZRANGEBYLEX', ORDER, '[' .. from, '(o', 'LIMIT', 0, 1)[1]
    from = member and 'n' .. ns_of(member) .. ':'
    if not member or trim_namespace(ns_of(member)) then break end
    from = 'n' .. ns_of(member) .. ';'
    if thread.checkpoints <= budget then break end
  end
  more = from ~= nil
end
if req.subgraphs then more = trim_finished_subgraphs() or more end
more = collect(4 * PAGE) or more
if req.keys and thread.checkpoints == 0 then
  remove_thread()
  return reply('ok')
end
save_thread()
return reply('ok', {more = more or nil, from = from})
