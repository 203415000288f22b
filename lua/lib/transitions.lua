-- How each event moves a thread's position and its calls. docs/architecture.md has this as a table.
-- uses: calls
-- So many questions that are no longer shown are remembered, as `used` and as `closed`.
local MOST_PAST = 64
-- A checkpoint remembers how so many writers found its answers.
local MOST_BEGINNINGS = 4

local function set_breakpoint(since)
  thread.pause = since and {rev = since, version = thread.version} or nil
end

local function set_head(key, record)
  local tasks = key and load('W' .. key)
  thread.head, thread.unfinished, thread.asking = key, record and record.unfinished, tasks and tasks.askers
end

-- Checkpoints or writes were removed, so the position is that of the latest checkpoint left.
local function on_removal()
  local member = newest('', 1)[1]
  thread.inner = nil
  set_head(member and key_of(member), member and require_record(key_of(member)))
  if thread.closed and thread.asking then
    -- rare: a question that the removed input had closed is open again.
    local shown = open_questions(true)
    thread.closed = string.gsub(thread.closed, '%S+', function(id)
      return shown[id] and not string.find(thread.used or '', id, 1, true) and ''
    end)
  end
end

-- The writes after the revision `floor`, up to `ceiling`, were taken back. They spend no answer.
local function on_writes_undone(floor, ceiling)
  local function is_undone(rev) return rev and rev > floor and rev <= (ceiling or math.huge) end
  if is_undone(thread.given) then thread.given = nil end
  if is_undone(thread.voided) then thread.voided = nil end
  if is_undone(thread.spent) then
    -- An answer that an earlier turn used stays used.
    local earlier = thread.taken and thread.taken.at
    thread.spent = not is_undone(earlier) and earlier or nil
  end
  thread.used = thread.used and string.gsub(thread.used, '#(%d+)[^#]*', function(rev)
    return is_undone(tonumber(rev)) and ''
  end)
end

-- How far the answers have got, if any is under way.
local function answers_now()
  return (thread.used or thread.given or thread.spent) and {
    asked = thread.asked, given = thread.given, spent = thread.spent, taken = thread.taken,
    restarted = thread.restarted, voided = thread.voided, used = thread.used}
end

local function restore_answers(earlier)
  for name in words('asked given spent taken restarted voided used') do thread[name] = earlier[name] end
end

-- A writer begins. Should its run be deleted, the head's answers go back to where they stand now.
local function remember_answers()
  local head = require_record(thread.head)
  if not (args.run_tag or head.answers) then return end
  head.answers = head.answers or {}
  table.insert(head.answers, {rev = thread.rev, found = answers_now()})
  if #head.answers > MOST_BEGINNINGS then table.remove(head.answers, 1) end
  save(thread.head, head)
end

-- Restores the answers as the first of the deleted runs found them, if no other has come since.
local function recall_answers(key, undone)
  local head = require_record(key)
  if not head.answers then return end
  for position = #head.answers, 1, -1 do
    local rev, is_undone = head.answers[position].rev, false
    for _, range in ipairs(undone) do
      is_undone = is_undone or rev >= range.floor and rev < (range.ceiling or math.huge)
    end
    if not is_undone then break end
    restore_answers(table.remove(head.answers).found)
  end
  save(key, head)
end

-- Runs were deleted, with the revisions in `undone`. If they were earlier ones, the thread is paused
-- as it was.
local function on_runs_deleted(undone)
  local head, since, edited = thread.head, breakpoint_since(), edited_since()
  move_version(args.op)
  set_last_writers_call(nil)
  local latest = undone[1] and newest('', 1)[1]
  if latest then recall_answers(key_of(latest), undone) end
  for _, range in ipairs(undone) do on_writes_undone(range.floor, range.ceiling) end
  on_removal()
  if thread.head ~= head then return end
  set_breakpoint(since)
  thread.edited = edited and {rev = edited, version = thread.version} or nil
end

-- Any write begins. An update keeps a breakpoint, as do the late writes of the run that reached it.
local function on_write()
  local is_new_writer, adopted = thread.writer ~= args.writer, nil
  if is_new_writer then
    -- rare: once a run.
    adopted = adopt_calls()
    if thread.head and answers_now() then remember_answers() end
  end
  if args.turn and not thread.undo then
    -- rare: once a turn.
    thread.undo = {
      turn = args.turn, floor = thread.rev, version = thread.version, position = current_position(),
      answers = answers_now()}
    remember_calls(thread.undo, adopted)
  end
  local kept = thread.pause and (args.is_update or not is_new_writer) and breakpoint_since()
  local edited = args.is_update and (current_position().since or edited_since())
  move_version(args.writer)
  set_breakpoint(kept)
  if edited then thread.edited = {rev = edited, version = thread.version} end
  set_last_writers_call(args.keyed and args.keyed.name)
end

-- New input or a fork uses up the stored answer, and overtakes the open calls.
local function on_input()
  overtake_calls()
  if args.turn and (args.restarts or not args.parent) then
    thread.spent, thread.restarted = thread.writer_since + 1, thread.writer_since + 1
  end
end

-- A checkpoint became the head. It is a breakpoint if its step ended on `interrupt_after`.
local function on_checkpoint(record)
  set_head(args.key, record)
  if args.pauses then set_breakpoint(thread.rev) end
end

-- A task's writes were stored: it asked, or it may have been the last asker and have finished.
local function on_task(write, tasks)
  if write.asks then
    -- rare
    local inner = thread.inner or {}
    for id, under in pairs(inner) do inner[id] = under == (args.under or under) and under or nil end
    for _, id in ipairs(write.asks) do inner[id] = args.under end
    thread.asked, thread.inner = thread.rev, next(inner) and inner
  end
  if write.key == thread.head then thread.asking = tasks.askers end
end

local function note_used(added)
  local ids, seen = {}, {[args.task or ''] = args.asks or args.finishes}
  -- A question that is asked again under its id is open again.
  for _, id in ipairs(args.asks or {}) do seen[id] = true end
  for id in words('#' .. int(thread.writer_since + 1) .. ' ' .. added .. ' ' .. (thread.used or '')) do
    if not seen[id] then seen[id], ids[#ids + 1] = true, id end
  end
  thread.used = string.gsub(table.concat(ids, ' '), '#%d+ #', '#')
end

-- The tasks that asked these questions have ended, so their answers can no longer be corrected.
-- In `used`, a task stands right before its question.
local function forget_answerers(ids)
  thread.used = string.gsub(thread.used, 'w%S+ (%S+)', function(id)
    return string.find(ids, id, 1, true) and id
  end)
end

-- Forgets the older of the used questions, but none that would then pass for open.
local function trim_used()
  local kept, count, shown = {}, 0, nil
  for turn, entries in string.gmatch(thread.used, '(#%d+)([^#]*)') do
    local start, task = #kept, ''
    for word in words(entries) do
      local is_task = string.sub(word, 1, 1) == 'w'
      count = count + (is_task and 0 or 1)
      shown = shown or count > MOST_PAST and open_questions(true)
      if not is_task and (not shown or shown[word] or (thread.inner or {})[word]) then
        kept[#kept + 1] = (#kept == start and turn .. ' ' or '') .. task .. word
      end
      task = is_task and word .. ' ' or ''
    end
  end
  if shown then thread.used = table.concat(kept, ' ') end
end

local function note_closed(ids)
  local closed = {}
  for _, id in ipairs(ids) do
    if id ~= ANY_QUESTION and not string.find(thread.used or '', id, 1, true) then closed[#closed + 1] = id end
  end
  for id in words(thread.closed) do
    if #closed < MOST_PAST then closed[#closed + 1] = id end
  end
  thread.closed = closed[1] and table.concat(closed, ' ')
end

-- Input, a fork or an update leaves the head's questions behind.
local function on_questions_left()
  local ids = {}
  for id in pairs(open_questions(true)) do ids[#ids + 1] = id end
  note_closed(ids)
end

-- The questions of the `checkpointer=True` subgraphs that an update's new step resumes.
local function resumed_questions()
  local resumed = {}
  for ns in words(args.resumes) do
    for _, id in ipairs(latest_questions(ns)) do resumed[id] = true end
  end
  return resumed
end

-- An update replaces the head's step. An answer that the step has failed on, or has not come to,
-- was for a question that is gone.
local function on_answers_left()
  if answer_progress().is_pending then overtake_calls() end
  local resumed, is_resumed = resumed_questions(), false
  for id in string.gmatch(thread.used or '', 'w%S+ (%S+)') do is_resumed = is_resumed or resumed[id] end
  if may_correct() and not is_resumed then thread.voided = thread.rev end
end

local function close_questions(ids)
  if not ids[1] then return end
  local closed = table.concat(ids, ' ')
  note_closed(ids)
  if thread.used then forget_answerers(closed) end
  note_used(closed)
end

-- An update replaces a subgraph's step. Its questions close, though the nodes around still show them.
-- Returns those that stay open, since the new step resumes the `checkpointer=True` subgraph that asked.
local function on_subgraph_update()
  local resumed, kept, closed, was_correctable = resumed_questions(), {}, {}, may_correct()
  for _, id in ipairs(latest_questions(args.ns)) do
    table.insert(resumed[id] and kept or closed, id)
  end
  close_questions(closed)
  if was_correctable and not may_correct() then thread.voided = thread.rev end
  return kept[1] and table.concat(kept, ' ')
end

-- The answers to these questions were replaced, so the calls that gave them end with no later turn.
local function on_correction(ids)
  local names = adopted_calls()
  for position = #names, 1, -1 do
    local keyed, is_replaced = find_call_if_intact(names[position]), false
    for id in words(keyed and keyed.answered) do is_replaced = is_replaced or string.find(ids, id, 1, true) end
    if is_replaced then table.remove(names, position) end
  end
end

-- A write stored an answer, used one or asked again, or it advanced a keyed call.
local function on_progress(progress)
  local answered = progress.answered or ''
  if progress.gives then thread.given = thread.writer_since + 1 end
  if progress.gives and thread.spent ~= thread.given then thread.taken = {input = progress.answer} end
  if progress.replaced then on_correction(progress.replaced) end
  if progress.named and thread.closed then
    -- rare: a closed question is answered after all, as at an earlier checkpoint.
    thread.closed = string.gsub(thread.closed, '%S+', function(id)
      return string.find(progress.named, id, 1, true) and ''
    end)
  end
  if answered ~= '' then
    -- A turn that brings no answer uses the one that the question already had.
    local last = not progress.answer and thread.taken
    local earlier = last and (last.at or thread.spent) == thread.spent and last or {}
    thread.spent = thread.writer_since + 1
    thread.taken = {
      at = thread.spent, ids = progress.named or earlier.ids or answered, input = progress.answer or earlier.input}
  end
  if thread.voided and args.task and string.find(thread.used or '', args.task, 1, true) then
    -- rare: the new step has resumed that task after all, in a `checkpointer=True` subgraph.
    thread.voided = nil
  end
  local has_ended = args.finishes or not args.task
  if thread.used and has_ended then forget_answerers(answered) end
  -- The node around a subgraph stays open when the subgraph's asker ends.
  if answered ~= '' and not (has_ended and args.ns == '') or args.asks and thread.used then
    -- rare
    note_used((args.task or '') .. ' ' .. answered)
  end
  if args.keyed then update_call(note_progress) end
end

-- A turn is over, with no word on where the thread stands.
local function on_turn_end(outcome)
  thread.ended, thread.ended_at = outcome, thread.rev
  if thread.used then trim_used() end
end

-- LangGraph has run the head's step again, so a question that it did not come to is out of reach.
-- A node that is retried, for one, calls its `@task`s under ids that no resumed run gives them.
local function close_unasked()
  local closed = {}
  for id in pairs(open_questions(true)) do
    local is_known = id == ANY_QUESTION or string.find(args.asked .. (thread.used or ''), id, 1, true)
    if not is_known then closed[#closed + 1] = id end
  end
  close_questions(closed)
end

-- A node that has gone on to a subgraph's breakpoint still shows the question that it has passed.
local function shows_only_used()
  for id in pairs(open_questions(true)) do
    if not string.find(thread.used or '', id, 1, true) then return false end
  end
  return true
end

-- A turn that ran to its end gives up the lock. With a step to go, it stands at a breakpoint.
local function on_finish(undo)
  -- An edit leaves the answers as they are, unless it forks.
  if undo and (not args.is_update or (thread.spent or 0) > undo.floor) then
    thread.given, thread.spent, thread.taken, thread.voided = nil, nil, nil, nil
    thread.used = thread.asking and thread.used
  end
  if undo and thread.asking and args.began_at == thread.head then
    -- rare
    close_unasked()
  end
  if not args.is_update and thread.unfinished and (not thread.asking or shows_only_used()) then
    set_breakpoint(breakpoint_since() or thread.rev)
  end
  thread.inner = nil
  on_turn_end(thread_status() == 'idle' and 'done' or 'waiting')
end

-- A turn was stopped. If it `is_undone`, with nothing to undo, its call may run anew.
local function on_stop(is_undone)
  if not is_undone then cancel_call(lock.holder.request) end
  on_turn_end('cancelled')
end

-- The turn's writes were removed. The earlier position and calls return.
local function on_rollback(undo)
  thread.version, thread.writer, thread.writer_since = undo.version, args.op, thread.rev
  restore_calls(undo, lock.holder.request)
  on_writes_undone(undo.floor)
  thread.used = nil
  if undo.answers then restore_answers(undo.answers) end
  if undo.position then set_breakpoint(undo.position.state == 'breakpoint' and undo.position.since) end
  on_removal()
  on_turn_end('cancelled')
end

-- A thread was put in place from a copy, and stands where its source did.
local function on_restore()
  local since = breakpoint_since()
  move_version(args.op)
  set_breakpoint(since)
end
