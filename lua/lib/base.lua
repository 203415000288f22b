-- What every script starts with: its keys, its request, the server's clock and its reply.
-- ARGV[1] is the request, a msgpack map. Later arguments are payloads, which stay opaque.
-- A reply is {msgpack map with a `status`, payload...}.
local RECENT, EXPIRY, NAMES = KEYS[1], KEYS[2], KEYS[3]
local DATA, ORDER, LOCK, QUEUE = KEYS[4], KEYS[5], KEYS[6], KEYS[7]
local call = redis.call
local req = cmsgpack.unpack(ARGV[1])
local clock = call('TIME')
local now_us = clock[1] * 1000000 + clock[2]
local now = math.floor(now_us / 1000)
local PAGE = 256

-- Lua would print a large number as 1e+14.
local function int(number)
  return string.format('%d', number)
end

local payloads = {false}

-- Adds a payload to the reply and returns its position there.
local function attach(payload)
  payloads[#payloads + 1] = payload
  return #payloads - 1
end

local function reply(status, fields)
  fields = fields or {}
  fields.status = status
  payloads[1] = cmsgpack.pack(fields)
  return payloads
end

local function corrupt(what)
  error('REDIS_SAVER_CORRUPT ' .. what .. ';')
end

-- At maxmemory Redis refuses a growing command only before a script's first write.
local function run_even_when_full()
  call('ZREM', NAMES, '')
end

local function seal(name, record)
  local packed = cmsgpack.pack(record)
  return string.sub(redis.sha1hex(name .. packed), 1, 8) .. packed
end

local function unseal(name, sealed)
  local packed = string.sub(sealed, 9)
  if string.sub(redis.sha1hex(name .. packed), 1, 8) ~= string.sub(sealed, 1, 8) then
    corrupt('a record fails its checksum')
  end
  return cmsgpack.unpack(packed)
end

-- The ids in a list of references, each of which may end in '@<channel>'.
local function words(text)
  return string.gmatch(text or '', '([^ @]+)[^ ]*')
end
