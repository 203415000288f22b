-- Storing tasks' writes, which come with a call of their own or are carried by another.
-- uses: write
-- A task keeps about so many batches for the case that the runs which replaced them are deleted.
local MOST_REPLACED = 8

local function find_batch(task, op)
  for _, batch in ipairs(task and task.batches or {}) do
    if batch.op == op then return batch end
  end
end

local function adds_something(task, write)
  local taken = {}
  for _, batch in ipairs(task.batches) do
    for _, slot in ipairs(batch.slots) do taken[slot] = slot >= 0 end
  end
  for _, slot in ipairs(write.slots) do
    if not taken[slot] then return not find_batch(task, write.op) end
  end
end

-- A batch goes once later ones replace all of it, unless a rollback, a delete or a repeat may need it.
local function without_replaced(batches)
  local kept, replaced = {}, {}
  local floor = thread.undo and thread.undo.floor or thread.run_floor
  -- Under `keep_last`, only the last run leaves its subgraphs' earlier checkpoints.
  local run_floor = (args.keep_turns or not args.keep_last) and thread.run_floor or 0
  for position = #batches, 1, -1 do
    local batch = batches[position]
    if floor and batch.rev <= floor then replaced, floor = {}, nil end
    local needed = batch.keyed or batch.rev <= run_floor and #kept < MOST_REPLACED
    for _, slot in ipairs(batch.slots) do
      needed = needed or slot >= 0 or not replaced[slot]
      replaced[slot] = true
    end
    if needed then table.insert(kept, 1, batch) else release(batch.refs) end
  end
  return kept
end

-- Returns the checkpoint's `tasks`, unsaved, or nothing if the write changes nothing.
local function store_task(write, body, tasks)
  local key = write.key
  if write.superseded and args.keep_last and call('HEXISTS', DATA, key) == 0 then return end
  local task = tasks and (tasks.first == write.task and tasks or load(write.task))
  if task then
    -- rare
    if not adds_something(task, write) then return end
  end
  retain(write.refs)
  local batch = {
    op = write.op, rev = thread.rev, slots = write.slots, refs = write.refs, body = body,
    finishes = write.finishes}
  if write.asks then
    -- rare
    batch.asks, batch.keyed = date_questions(write.asks, task), args.keyed and true
  end
  if task then
    -- rare
    table.insert(task.batches, batch)
    task.batches = without_replaced(task.batches)
  elseif tasks then
    task = {previous = tasks.last, batches = {batch}}
    tasks.last = write.task
  else
    task = {first = write.task, batches = {batch}}
    tasks = task
  end
  update_task(write.task, tasks, task)
  on_task(write, tasks)
  if thread.undo and key ~= thread.undo.newest then
    -- rare
    local record = load(key)
    if record and rev_of(record.place .. key) <= thread.undo.floor then
      call('ZADD', ORDER, 0, '!w' .. key .. write.task)
    end
  end
  return tasks
end

-- Stores the carried writes and then the call's `own`, all of which are at the checkpoint `key`.
local function store_tasks(key, own)
  local stored, changed = load('W' .. key), nil
  for position, write in ipairs(carried) do
    changed = store_task(write, ARGV[2 + position], changed or stored) or changed
  end
  changed = own and store_task(own, ARGV[2], changed or stored) or changed
  if not changed then return end
  save('W' .. key, changed)
  if key ~= thread.head then
    -- rare
    announce(key)
  end
end
