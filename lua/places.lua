-- Lists up to `req.limit` checkpoint places, of all namespaces, that sort after `req.after`.
-- Status: ok.
open_thread()
local from = '(' .. (req.after or 'n')
return reply('ok', {places = call('ZRANGEBYLEX', ORDER, from, '(o', 'LIMIT', 0, req.limit)})
