-- Reads the nodes under `req.refs`, or the transcript `req.transcript` with its entries.
-- Status: ok, freed (pruning took a node since the caller learned of it).
open_thread()
local transcript = req.transcript and load(req.transcript)
if not fetch_nodes(transcript and transcript.tip or req.refs) then return reply('freed') end
return reply_with_nodes({transcript = transcript or nil})
