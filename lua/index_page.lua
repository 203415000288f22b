-- Reads up to `req.limit` entries of one bucket's index, after sweeping expired ones.
-- With `req.prefix`: names in order, after `req.after`. Else: most recently active first, from
-- the score `req.from` down, skipping `req.skip` and those active in the last `req.idle` ms.
-- Status: ok, with `ids` and `scores`.
sweep_index(PAGE)
local ids, scores = {}, {}
if req.prefix then
  local from = req.after and '(' .. req.after or '[' .. req.prefix
  ids = call('ZRANGEBYLEX', NAMES, from, '(' .. req.prefix .. '\255', 'LIMIT', 0, req.limit)
  for position, id in ipairs(ids) do scores[position] = tonumber(call('ZSCORE', RECENT, id) or 0) end
else
  local from = math.min(req.from or math.huge, req.idle and (now - req.idle + 1) * 800 or math.huge)
  local page = call(
    'ZREVRANGEBYSCORE', RECENT, from == math.huge and '+inf' or int(from), '-inf',
    'WITHSCORES', 'LIMIT', req.skip, req.limit)
  for position = 1, #page, 2 do
    ids[#ids + 1] = page[position]
    scores[#scores + 1] = tonumber(page[position + 1])
  end
end
return reply('ok', {ids = ids, scores = scores, now = now})
