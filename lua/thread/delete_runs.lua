-- Removes some checkpoints of the runs with `args.run_tags`. With `args.heads`, the checkpoints that
-- are then the latest, it also takes back what those runs wrote there, such as an answer.
-- `args.after_gap` is the oldest checkpoint, if none would be left and earlier ones were pruned.
-- uses: runs archive
local function is_deletable(record, key)
  return record and not record.hidden and rev_of(record.place .. key) > (thread.copied_at or 0)
end

local function is_of_the_runs(member)
  return string.find(args.run_tags, string.sub(member, -TAG_LENGTH), 1, true)
end

-- Whether the pruned checkpoints were all of these runs too.
local function began_the_thread()
  local listed = run_ids_of(args.id, rev_of(load(args.after_gap).place .. args.after_gap))
  for _, member in ipairs(listed) do
    if not is_of_the_runs(member) then return false end
  end
  return listed[1] and run_floor_of(listed[1]) == 0
end

open_thread()
if not thread then return reply('ok') end
open_lock()
if held_until() and not owns_lock() then return reply('busy') end
if args.after_gap and is_deletable(load(args.after_gap), args.after_gap) and not began_the_thread() then
  return reply('no_earlier_turn')
end
run_even_when_full()

local has_changed = false
for _, key in ipairs(args.keys) do
  local record = load(key)
  if is_deletable(record, key) then
    hide(record.place .. key)
    has_changed = true
  end
end
local listed, undone = args.heads and run_ids_of(args.id) or {}, {}
local latest = newest('', 1)[1]
for number, member in ipairs(listed) do
  local floor, ceiling = run_floor_of(member), listed[number + 1] and run_floor_of(listed[number + 1])
  if is_of_the_runs(member) then
    unlist_run_ids(args.id, {member})
    list_run_id(ceiling and DELETED_RUN or NO_RUN_ID, floor)
    has_changed = true
  end
  local was_deleted = string.sub(member, -TAG_LENGTH) == DELETED_RUN
  if is_of_the_runs(member) or was_deleted and latest and ceiling and ceiling >= rev_of(latest) then
    undone[#undone + 1] = {floor = floor, ceiling = ceiling}
  end
end
if not has_changed then return reply('ok') end
for _, range in ipairs(undone) do
  for _, key in ipairs(args.heads) do undo_tasks(key, range.floor, range.ceiling) end
end

-- The results and events of background runs could show what is gone.
forget_runs_by(now)
let_go_of_kept(math.huge, -1)
-- A last run that stays is kept in mind, or a writer without a run id would not end its range.
if string.find(args.run_tags, thread.run_tag or '', 1, true) then thread.run_tag, thread.run_floor = nil, nil end
on_runs_deleted(undone)
if thread.checkpoints == 0 and not has_own_settings() then
  if thread.objects then doom_objects(thread) end
  remove_thread()
  advance()
  return reply('ok')
end
index_thread(held_until())
refile(args.id)
local more = collect(4 * TRIM_STEP)
save_thread()
-- Runs may have been parked at a question that is gone.
advance()
return reply('ok', {more = more or nil})
