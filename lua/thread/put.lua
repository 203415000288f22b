-- Stores a checkpoint as the latest of its namespace.
-- uses: tasks

-- The reply to a call that was stored before, or whose checkpoint cannot be stored again.
local function repeated(old)
  if old.writer == args.writer then return already_applied(rev_of(old.place .. args.key)) end
  return old.hidden and old.needed and reply('missing', {ids = {args.key}})
end

local function has_a_transcript_moved()
  for _, append in ipairs(args.transcripts) do
    local transcript = thread and load(append.name)
    if (transcript and (transcript.tip or '')) ~= append.was then return true end
    coming[append.name] = true
  end
end

local function append_to_transcript(append)
  local transcript = load(append.name)
  if not transcript then
    transcript = {fork_id = append.fork_id, fork_seq = append.fork_seq}
    unclaimed[append.name] = true
  elseif thread.undo and not members('!t' .. append.name, 1)[1] then
    local before = table.concat({append.name, int(transcript.last), transcript.tip or ''}, ' ')
    call('ZADD', ORDER, 0, '!t' .. before)
  end
  retain(append.tip)
  release(transcript.tip)
  transcript.tip, transcript.last = append.tip, append.last
  save(append.name, transcript)
end

-- Returns the parent's record with the delta channels that are rebuilt from it, if any is new.
local function parent_with_needs()
  local parent = require_record(args.parent)
  local needed = parent.needed or ''
  for _, channel in ipairs(args.needs) do
    if not string.find(needed, channel, 1, true) then needed = needed .. channel end
  end
  if needed == parent.needed then return nil end
  parent.needed = needed
  return parent
end

local function take_over(old, record)
  release(old.refs)
  release(old.links)
  record.needed, record.turn, record.precedes_turn = old.needed, old.turn, old.precedes_turn
  if old.hidden then retain(args.key) else record.place = old.place end
end

open_thread()
open_lock()
local old = thread and load(args.key)
if old then
  -- rare
  local answer = repeated(old)
  if answer then return answer end
elseif thread and args.base and string.find(thread.finals or '', args.key, 1, true) then
  -- rare: the run's last checkpoint was stored, built on and trimmed while its reply was lost.
  return already_applied()
end

local refusal = lock_refusal() or version_refusal()
if refusal then return refusal end
local refs = args.links and args.refs .. ' ' .. args.links or args.refs
if args.transcripts then
  -- rare
  if has_a_transcript_moved() then return reply('stale') end
end
refusal = missing_refusal(args.tips and refs .. ' ' .. args.tips or refs)
if refusal then return refusal end
if args.needs and args.needs[1] then
  -- rare
  local parent = parent_with_needs()
  if parent and parent.hidden then return reply('missing', {ids = {args.parent}}) end
  if parent then save(args.parent, parent) end
end

start_revision()
local is_input = args.ns == '' and (args.restarts or not args.parent or args.parent ~= thread.head)
if thread.asking and (is_input or args.is_update and args.ns == '') then
  -- rare
  on_questions_left()
end
if args.is_update and args.ns == '' and (thread.given or thread.spent) then
  -- rare
  on_answers_left()
end
if is_input then on_input() end
local kept_questions
if args.is_update and args.ns ~= '' then
  -- rare
  kept_questions = on_subgraph_update()
end
store_pieces()
if args.carried then store_tasks(args.parent) end
if args.transcripts then
  -- rare
  for _, append in ipairs(args.transcripts) do append_to_transcript(append) end
end

local record = {
  place = place(args.ns, thread.rev), writer = args.writer, parent = args.parent, owner = args.owner,
  refs = args.refs, links = args.links, unfinished = args.unfinished, body = ARGV[2],
  pauses = args.pauses, questions = kept_questions}
if args.is_update or args.updates then
  -- rare
  record.results_at = revision_of_results(args.updates or args.parent)
  thread.keeps_results = thread.keeps_results or record.results_at and true
end
retain(refs)
if old then
  -- rare
  take_over(old, record)
elseif args.ns == '' and (args.keep_turns or thread.numbers_turns) then
  -- rare
  number_turn(record)
end
if not old or old.hidden then
  call('ZADD', ORDER, '0', record.place .. args.key)
  call('ZREM', ORDER, '?' .. args.key, '-' .. args.key)
  thread.checkpoints = thread.checkpoints + 1
end
save(args.key, record)
thread.last_put = args.key
if args.owner then
  -- rare
  call('ZADD', ORDER, 0, '@' .. args.owner .. args.ns)
  announce(args.owner)
end
if args.ns == '' and old then
  -- rare
  on_removal()
elseif args.ns == '' then
  on_checkpoint(record)
end
if thread.undo then
  call('ZADD', ORDER, '0', '!n' .. args.ns)
  -- A rollback takes a new checkpoint's writes with it, so those need no entry.
  thread.undo.newest = not old and args.key or nil
end

local more = false
if args.keep_last and not (args.keep_turns and (thread.undo or args.owner)) then
  -- rare
  -- Parallel tasks can share a namespace and a delta chain, so each may need any of its own.
  local up_to = args.shares_chain and thread.writer_since or nil
  more = trim(args.ns, args.keep_last, args.keep_turns and turns_floor(), thread.undo and thread.undo.floor, up_to)
  more = trim_finished_subgraphs() or more
end
return commit(more)
