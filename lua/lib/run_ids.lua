-- Which threads have checkpoints of a LangGraph `run_id`, so that deleting those reads no others.
-- These stand in NAMES, behind a byte that no name has. A tag is a digest of the run id.
--   '\255r<tag><name>'               by run
--   '\255s<name>\1<revision><tag>'   by thread, with the revision before the run
--   '\255u<name>'                    a thread whose runs are not listed yet, such as an imported one
--   '\255t'                          all other threads of the bucket have theirs listed
-- Archiving packs a page of a thread's first two kinds, which stay so until they are read by thread:
--   '\255x<handle><name>\1<revision>:<tag> ...'  by thread. A handle is a short digest.
--   '<handle of tag><handle of name>'            by run, in lib/packed_set.lua
-- uses: packed_set
local TAG_LENGTH, ALL_LISTED, PACKED = 16, '\255t', '\255x'
-- Marks where a run ended and a writer without a run id began.
local NO_RUN_ID = string.rep('-', TAG_LENGTH)
-- Marks a deleted run that others followed. What it wrote onto their ancestors goes with them.
local DELETED_RUN = string.rep('.', TAG_LENGTH)

local function run_floor_of(member)
  return tonumber(string.sub(member, -TAG_LENGTH - 12, -TAG_LENGTH - 1))
end

local function handle_of(text)
  return string.sub(redis.sha1hex(text), 1, 5)
end

local function names_after(start)
  local names = call('ZRANGEBYLEX', NAMES, '[' .. start, '(' .. start .. '\255')
  for position, member in ipairs(names) do names[position] = string.sub(member, #start + 1) end
  return names
end

local function list_run_id(tag, rev, name)
  name = name or args.id
  call('ZADD', NAMES, 0, '\255r' .. tag .. name, 0, string.format('\255s%s\1%012d%s', name, rev, tag))
end

-- A tag can recur, but gets one entry: a page of equal entries cannot be split.
local function tags_in(runs)
  local tags = {}
  for tag in string.gmatch(runs, ':(%S+)') do tags[tag] = true end
  return tags
end

local function unpack_run_ids(name)
  local handle = handle_of(name)
  local start = PACKED .. handle .. name .. '\1'
  for _, runs in ipairs(names_after(start)) do
    -- rare
    call('ZREM', NAMES, start .. runs)
    for tag in pairs(tags_in(runs)) do remove_entry(handle_of(tag) .. handle) end
    for rev, tag in string.gmatch(runs, '(%d+):(%S+)') do list_run_id(tag, rev, name) end
  end
end

local function run_ids_of(name, below_rev, limit)
  unpack_run_ids(name)
  local start = '\255s' .. name .. '\1'
  local stop = start .. (below_rev and string.format('%012d', below_rev) or ':')
  return call('ZRANGEBYLEX', NAMES, '[' .. start, '(' .. stop, 'LIMIT', 0, limit or -1)
end

local function unlist_run_ids(name, listed)
  for _, member in ipairs(listed) do
    call('ZREM', NAMES, member, '\255r' .. string.sub(member, -TAG_LENGTH) .. name)
  end
end

local function pack_run_ids()
  local listed, handle, runs = run_ids_of(args.id, nil, PAGE), handle_of(args.id), {}
  if not listed[1] then return end
  for position, member in ipairs(listed) do
    runs[position] = int(run_floor_of(member)) .. ':' .. string.sub(member, -TAG_LENGTH)
  end
  local packed = table.concat(runs, ' ')
  for tag in pairs(tags_in(packed)) do add_entry(handle_of(tag) .. handle) end
  call('ZADD', NAMES, 0, PACKED .. handle .. args.id .. '\1' .. packed)
  unlist_run_ids(args.id, listed)
end

local function threads_of_run(tag)
  local names = names_after('\255r' .. tag)
  for handle in pairs(entries_after(handle_of(tag))) do
    for _, packed in ipairs(names_after(PACKED .. handle)) do
      -- Other runs and threads can have the same handles.
      if string.find(packed, ':' .. tag, 1, true) then names[#names + 1] = string.match(packed, '^[^\1]*') end
    end
  end
  return names
end
