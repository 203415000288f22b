-- Reads up to `req.limit` checkpoints with their writes, without values, going from `req.key`
-- (default: the latest of `req.ns`) from parent to parent, hidden ones included.
-- Status: ok, with `next` where the chain goes on.
open_thread()
req.writes = true
local found, key = {}, req.key
if thread and not key then
  local member = newest(req.ns, 1)[1]
  key = member and key_of(member)
end
while key and #found < req.limit do
  local record = load(key)
  if record then found[#found + 1] = fetch_checkpoint(key, record) end
  key = record and record.parent
end
return reply('ok', {found = found, next = key})
