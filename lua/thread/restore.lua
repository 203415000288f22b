-- Builds a thread from pages in two scratch keys, then puts it in place in one step.
-- With `args.object`, the pages are that object's, and replace only the stub that names it.
-- uses: transitions retention metadata archive
local STAGED_DATA, STAGED_ORDER = KEYS[10], KEYS[11]

open_lock()
local readable = open_thread_if_usable(true)
if args.discard then
  call('UNLINK', STAGED_DATA, STAGED_ORDER)
  note_copy(nil)
  return reply('ok')
elseif args.object and not (stub and stub.object == args.object) then
  return reply('not_archived')
elseif args.begin then
  -- Only the commit can tell whether the pages are the kept file of a stub, and bring that back.
  local may_come_back = stub and stub.objects == 'k'
  if args.skips_existing and (thread or not readable) and not may_come_back then return reply('exists') end
  note_copy(now + args.keep_for)
  return reply('ok')
end

if args.op and readable and thread and thread.restored_by == args.op then
  call('HSET', DATA, 'format', FORMAT)
  return reply('ok', {affects_runs = (effective_ttl() or thread.parked) and true})
end
-- A page that arrives after its copy was given up, or after a delete, must store nothing.
if not (lock.copies and lock.copies[args.scratch]) then
  return reply(lock.deleted and 'deleted' or 'incomplete')
end

local pages = tonumber(call('HGET', STAGED_DATA, 'pages') or 0)
if args.page then
  if pages < args.page - 1 then return reply('incomplete') end
  call('HSET', STAGED_DATA, 'pages', math.max(pages, args.page))
  if ARGV[2] then call('HSET', STAGED_DATA, unpack(ARGV, 2)) end
  local scored = {'0', ''}
  for position, member in ipairs(args.members) do scored[2 * position + 1], scored[2 * position + 2] = '0', member end
  call('ZADD', STAGED_ORDER, unpack(scored))
  call('PEXPIRE', STAGED_DATA, args.keep_for)
  call('PEXPIRE', STAGED_ORDER, args.keep_for)
  note_copy(now + args.keep_for)
  return reply('ok')
end

if pages ~= args.commit then return reply('incomplete') end
local staged = call('HMGET', STAGED_DATA, 'format', 'thread')
refuse_newer(staged[1])
local valid, source = pcall(unpack_with_checksum, 'thread', staged[2])
if not valid or not FORMATS[staged[1]] or call('HLEN', STAGED_DATA) - 1 ~= source.fields
  or call('ZCARD', STAGED_ORDER) ~= source.members then
  return reply('invalid')
end

local function put_in_place()
  call('UNLINK', DATA, ORDER)
  call('RENAME', STAGED_DATA, DATA)
  call('RENAME', STAGED_ORDER, ORDER)
  -- A rename keeps the short TTL of the scratch keys.
  call('PERSIST', DATA)
  call('PERSIST', ORDER)
  call('HDEL', DATA, 'pages')
  thread = source
  note_copy(nil)
end

-- The thread is as it was, with its version, its deadline and what has been set on its stub.
local function bring_back()
  local metadata = load_metadata()
  put_in_place()
  for name in words('objects ttl own_ttl pinned') do thread[name] = stub[name] end
  thread.back = {at = now, stub = {}}
  for name in words('object stamp is_encrypted unlisted') do thread.back.stub[name] = stub[name] end
  thread.restored_by = not args.object and args.op or thread.restored_by
  if metadata and metadata.op ~= metadata_op() then replace_metadata(metadata) end
  if not thread.undo then remove_members('!') end
  save_thread()
  if stub.deadline then
    call('PEXPIREAT', DATA, int(stub.deadline))
    call('PEXPIREAT', ORDER, int(stub.deadline))
    call('ZADD', EXPIRY, int(stub.deadline), args.id)
  end
  index_thread()
  call('ZADD', NAMES, 0, args.id, 0, UNARCHIVED .. args.id)
  retire_object()
  return reply('ok')
end
-- An import of a stub's own object brings its thread back too, unless it was told what to do.
local is_told = args.as_new or args.overwrite or args.skips_existing and stub and stub.objects ~= 'k'
if stub and not is_told and source.version == stub.version and source.stamp == stub.stamp then
  return bring_back()
end
if args.object then return reply('invalid') end
if (thread or not readable) and not args.overwrite then return reply('exists') end
if args.version and current_version() ~= args.version then return reply('exists') end
if held_until() and not owns_lock() then return reply('busy') end

-- A copy leaves its source's keyed calls behind, a page at a time and still out of sight.
local function forget_staged_calls()
  local data, order, target = DATA, ORDER, thread
  DATA, ORDER, thread = STAGED_DATA, STAGED_ORDER, source
  local calls = members('=', PAGE)
  if calls[1] then
    for _, member in ipairs(calls) do forget_call(key_of(member)) end
    source.fields, source.members = call('HLEN', DATA) - 1, call('ZCARD', ORDER)
    call('HSET', DATA, 'thread', pack_with_checksum('thread', source))
  end
  DATA, ORDER, thread = data, order, target
  return calls[PAGE] ~= nil
end
if args.as_new and forget_staged_calls() then return reply('more') end

local replaced, own_metadata = thread or {}, thread and args.as_new and load_metadata()
if lock.holder and not owns_lock() then revoke_lapsed('lost') end
put_in_place()
remove_members('!')
on_restore()
thread.restored_by, thread.undo, thread.finals, thread.last_put = args.op, nil, nil, nil
thread.parked, thread.all_parked, thread.unparked = replaced.parked, replaced.all_parked, nil
thread.fence = math.max(replaced.fence or 0, thread.fence or 0)
-- A thread that is new and no copy was built under a short TTL, which is not its own.
local source_ttl = args.is_copy and (thread.own_ttl or thread.ttl) or not args.as_new and thread.ttl
thread.ttl = ttl_after_write(replaced.ttl or source_ttl)
thread.updated = next_tick()
unlist_run_ids(args.id, run_ids_of(args.id))
if args.is_copy then
  thread.copied_at, thread.run_tag, thread.run_floor = thread.rev, nil, nil
else
  call('ZADD', NAMES, 0, '\255u' .. args.id)
end
if args.as_new then
  thread.created = replaced.created or now
  set_last_writers_call(nil)
  thread.pinned, thread.own_ttl = replaced.pinned, replaced.own_ttl
  if own_metadata then replace_metadata(own_metadata) end
end
-- The objects in the archive are found by their thread's `created`.
thread.objects, thread.back = replaced.created == thread.created and replaced.objects or nil, nil
-- This may be the object of a stub that was lost.
if not readable and swept_until() then thread.objects = 'e' end
if stub and thread.objects then retire_object() end
if replaced.objects == 'e' and not thread.objects then doom_objects(replaced) end
-- The thread may have expired before this import, and no pass has seen that yet. Left to one, the
-- erasure of its old objects would cover a new upload too, or be forgotten with the next stub.
local old_deadline = not thread.objects and tonumber(call('ZSCORE', DEADLINES, deadline_entry(thread, 'e')))
if old_deadline and old_deadline <= now then
  doom_objects({created = thread.created, objects = 'e'})
elseif old_deadline then
  thread.objects = 'e'
end
-- Runs are no part of a copy, nor are the trimmed checkpoints that they kept.
let_go_of_kept(math.huge, -1)
collect(16 * PAGE)
sweep_index(16)
save_thread()
renew_thread(held_until())
note_deadline()
return reply('ok', {affects_runs = replaced.version and (effective_ttl() or thread.parked) and true})
