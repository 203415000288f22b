-- Reading and writing the fields of DATA and the members of ORDER, and counting their bytes.
-- Members start with 'n' (a checkpoint's place), '=' (an idempotency record's deadline), '!' (what a
-- running turn touched), or '@', '-', '?' and '^' (see lib/retention.lua).
-- uses: base
local thread
local loaded_sizes = {}

-- The numerous records are stored as arrays: their field names would outweigh their content.
local TASK = {'batches', 'asking', 'previous', 'first', 'last', 'askers'}
local BATCH = {'op', 'rev', 'slots', 'refs', 'body', 'finishes', 'asks', 'keyed'}
local LAYOUTS = {
  c = {
    'place', 'writer', 'refs', 'body', 'parent', 'unfinished', 'links', 'owner', 'needed',
    'hidden', 'kept_until', 'pauses', 'turn', 'precedes_turn', 'results_at', 'questions', 'answers'},
  w = TASK, W = TASK}

local function to_row(layout, record)
  -- A table that starts at its full size need not grow.
  local row = {unpack(layout)}
  for position = 1, #layout do row[position] = record[layout[position]] or false end
  while row[#row] == false do row[#row] = nil end
  if layout == TASK then
    row[1] = {}
    for position, batch in ipairs(record.batches) do row[1][position] = to_row(BATCH, batch) end
  end
  return row
end

local function from_row(layout, row)
  local record = {}
  for position = 1, #row do record[layout[position]] = row[position] or nil end
  if layout == TASK then
    for position, batch in ipairs(row[1]) do row[1][position] = from_row(BATCH, batch) end
  end
  return record
end

-- The other fields are numbers, or pieces, whose checksum only the client can verify.
local function is_record(name)
  return name ~= 'format' and not string.match(name, '^[vlk+]')
end

local function load(name)
  local stored = call('HGET', DATA, name)
  if not stored then return nil end
  -- rare: most writes find nothing.
  loaded_sizes[name] = #name + #stored
  local layout, record = LAYOUTS[string.sub(name, 1, 1)], unpack_with_checksum(name, stored)
  return layout and from_row(layout, record) or record
end

local function require_record(name)
  return load(name) or corrupt('a record is missing')
end

local function save(name, record)
  local layout = LAYOUTS[string.sub(name, 1, 1)]
  local stored = pack_with_checksum(name, layout and to_row(layout, record) or record)
  thread.bytes = thread.bytes + #name + #stored - (loaded_sizes[name] or 0)
  loaded_sizes[name] = #name + #stored
  call('HSET', DATA, name, stored)
end

local function erase(name)
  thread.bytes = thread.bytes - #name - call('HSTRLEN', DATA, name)
  loaded_sizes[name] = nil
  call('HDEL', DATA, name)
end

local function members(prefix, limit)
  return call('ZRANGEBYLEX', ORDER, '[' .. prefix, '(' .. prefix .. '\255', 'LIMIT', 0, limit)
end

local function remove_members(prefix)
  call('ZREMRANGEBYLEX', ORDER, '[' .. prefix, '(' .. prefix .. '\255')
end
