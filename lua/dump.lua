-- Reads one page of a thread's raw fields and members, for copying and exporting.
-- The pages are one snapshot if they all carry the same `stamp`.
-- req.cursor, req.after   where the hash and the sorted set go on; absent once that one is done
-- req.freeze              first copy the thread to KEYS[8] and KEYS[9]; `req.frozen` reads those
-- Status: ok, unknown.
local FROZEN_DATA, FROZEN_ORDER = KEYS[8], KEYS[9]
local PAGE_BYTES = 1048576

if req.freeze then
  open_thread()
  if not thread then return reply('unknown') end
  call('COPY', DATA, FROZEN_DATA, 'REPLACE')
  call('COPY', ORDER, FROZEN_ORDER, 'REPLACE')
end
if req.frozen then
  DATA, ORDER = FROZEN_DATA, FROZEN_ORDER
  if call('EXISTS', DATA, ORDER) < 2 then return reply('unknown') end
  call('PEXPIRE', DATA, req.patience)
  call('PEXPIRE', ORDER, req.patience)
end
open_thread()
if not thread then return reply('unknown') end

local result = {
  version = thread.version, stamp = thread.version .. ':' .. int(thread.stamp), members = {}}
if req.cursor then
  -- Fewer fields at a time from a thread whose values are large.
  local count = math.min(PAGE, math.ceil(PAGE_BYTES * thread.fields / math.max(thread.bytes, 1)))
  local page = call('HSCAN', DATA, req.cursor, 'COUNT', count)
  result.cursor = page[1] ~= '0' and page[1] or nil
  for _, text in ipairs(page[2]) do attach(text) end
end
if req.after then
  result.members = call('ZRANGEBYLEX', ORDER, '(' .. req.after, '+', 'LIMIT', 0, PAGE)
  result.after = result.members[PAGE]
end
return reply('ok', result)
