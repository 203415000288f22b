-- Records of requests with an idempotency key. '=<deadline><name>' in ORDER times them out.

local function request_member(name, record)
  return '=' .. string.format('%015d', record.ends) .. name
end

local function live_request(name)
  local record = thread and name and load(name)
  if record and record.ends > now then return record end
end

local function forget_request(name)
  local record = load(name)
  if record then
    call('ZREM', ORDER, request_member(name, record))
    erase(name)
  end
end

local function replace_request(name, record)
  forget_request(name)
  if record then
    call('ZADD', ORDER, 0, request_member(name, record))
    save(name, record)
  end
end

local function forget_old_requests()
  local passed = '(=' .. string.format('%015d', now)
  for _, member in ipairs(call('ZRANGEBYLEX', ORDER, '[=', passed, 'LIMIT', 0, 16)) do
    forget_request(key_of(member))
  end
end

-- Applies `change` to the record of `req.request` and restarts its window.
local function update_request(change)
  local name = req.request.name
  local record = live_request(name) or {input = req.request.input, stage = 0, start = thread.rev}
  change(record)
  record.ends, record.rev = now + req.request.window, thread.rev
  replace_request(name, record)
end
