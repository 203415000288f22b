-- Where a thread stands. Only this file and lib/transitions.lua read and set the fields that say so:
--   asking, asked    how many tasks of the head wait for an answer; the revision of the last question
--   inner            the questions that only a subgraph has stored so far, each with its root checkpoint
--   unfinished       the head has a step to go
--   pause            a breakpoint: the revision that reached it, and the version at which it holds
--   edited           the same, for a question that an update has left to be resumed
--   given, spent     the first revision of the turn that last stored an answer without an id, and of
--                    the turn that last used an answer or brought input, and was then cut short
--   taken            the ids and the fingerprint of the answer that was used `at` that turn,
--                    or just the fingerprint of one that is only `given`
--   restarted        `spent`, if it was input that spent the answer
--   voided           the revision of an update that replaced the task which had failed on that answer
--   used             the questions that were answered or closed in nodes which have not ended, and
--                    the tasks that were answered. What one turn added follows '#' and its first revision
--   closed           the latest questions that were closed without an answer
--   ended, ended_at  how the last turn ended, as of a revision
-- uses: lock questions
local NO_VERSION = '0'

local function current_version()
  return thread and thread.version or NO_VERSION
end

-- The status under which a thread is listed.
local function thread_status()
  if thread.asking then return 'waiting' end
  return thread.unfinished and 'unfinished' or 'idle'
end

local function held_since(pause)
  return pause and pause.version == thread.version and thread.unfinished and pause.rev
end

local function breakpoint_since()
  return held_since(thread.pause)
end

local function edited_since()
  return thread and not thread.asking and held_since(thread.edited)
end

-- `state` is absent, idle, unfinished, breakpoint or questions. The last two have a `since`.
local function current_position()
  local version = current_version()
  if not (thread and thread.head) then return {version = version, state = 'absent'} end
  local since = breakpoint_since() or nil
  if thread.asking and not since then return {version = version, state = 'questions', since = thread.asked or 0} end
  return {version = version, state = since and 'breakpoint' or thread_status(), since = since}
end

local function is_paused()
  return current_position().since ~= nil
end

-- The position that a rollback of the running turn would return to.
local function position_before_turn()
  local earlier = thread.undo.position or current_position()
  return {version = thread.undo.version, state = earlier.state, since = earlier.since}
end

-- Whether the last writer's run has gone as far as it can by itself.
local function is_at_rest()
  local has_asked = thread.asking and (thread.asked or 0) > (thread.writer_since or 0)
  return not thread.unfinished or has_asked or breakpoint_since()
end

-- How far the last answer has got. LangGraph would give a used one to the next question too.
local function answer_progress()
  local spent, asked = thread.spent or 0, thread.asked or 0
  local shown, used = {}, thread.spent and thread.asking and outdated_questions() or {}
  used[#used + 1] = thread.used
  if spent > asked and thread.asking then
    -- Format 1 has questions without `asked`.
    for id, since in pairs(open_questions()) do shown[#shown + 1], asked = id, math.max(asked, since) end
  end
  return {
    head = thread.head or '', used = table.concat(used, ' '), shown = table.concat(shown, ' '),
    is_spent = spent > asked,
    taken = thread.taken and thread.taken.at == spent and thread.taken or nil,
    is_pending = (thread.given or 0) > math.max(spent, asked)}
end

-- Whether `used` names a task, so that its answer can still be replaced.
local function may_correct()
  return string.find(thread.used or '', 'w', 1, true) ~= nil
end

local function is_voided()
  return (thread.voided or 0) > (thread.spent or math.huge)
end

-- Whether a turn that was cut short has used an answer to this question, which may come again to
-- go on, or to correct it.
local function may_answer_again(id, taken)
  if not thread.spent or thread.spent == thread.restarted or is_voided() then return false end
  -- Format 1 has no `taken`.
  if not thread.taken then return true end
  return taken and string.find(taken.ids, id, 1, true) or string.find(thread.used or '', 'w%S+ ' .. id)
end

-- Whether an answer to these ids, which may be none, would vanish: it reaches no question, or names
-- one that was closed. Clients that send all their answers each time name answered ones too.
local function is_unasked(ids)
  local progress = answer_progress()
  local is_discarded = thread.spent == thread.restarted and not thread.asking
  if not ids[1] then return progress.is_spent and (is_discarded or is_voided()) end
  local shown, inner, counts = open_questions(true), thread.inner or {}, false
  for _, id in ipairs(ids) do
    local is_shown = shown[id] or shown[ANY_QUESTION] or inner[id] == progress.head
    -- A node goes on showing the answered and closed questions of its subgraph.
    local is_open = is_shown and not string.find(progress.used, id, 1, true)
    if not is_open and string.find(thread.closed or '', id, 1, true) then return true end
    counts = counts or is_open or (is_shown or progress.is_spent) and may_answer_again(id, progress.taken)
  end
  return not counts
end

-- Whether the thread stands where its last turn paused, with no attempt to resume it since.
local function is_undisturbed()
  return thread.ended == 'waiting' and is_paused()
end

-- How the last turn ended: done, waiting, failed, cancelled or crashed.
local function last_turn()
  local holder = lock.holder
  if held_until() then return thread.ended end
  if holder and holder.turn and not holder.stopped then return 'crashed' end
  if thread.ended_at == thread.rev then return thread.ended end
  if thread.undo then return 'crashed' end
  -- A run without the lock does not say how it ends.
  return thread.asking and 'waiting' or not thread.unfinished and 'done' or nil
end
