-- Prepended to every script. ARGV[1] is the server's format; times are in microseconds.
local meta, records, index, leases, counts, log = unpack(KEYS)

local format, head = unpack(redis.call('HMGET', meta, 'format', 'head'))
if format and tonumber(format) > tonumber(ARGV[1]) then
  return redis.error_reply('REWARM_FORMAT ' .. format)
end
head = tonumber(head) or 0

local time = redis.call('TIME')
local now = time[1] * 1000000 + time[2]

-- Lua would print a number of this size with an exponent.
local function digits(number)
  return string.format('%016.0f', number)
end

-- Call this before any write. A Redis at maxmemory refuses a script only if its first write
-- allocates memory, so after the deletion below the script may write anything.
local function is_full()
  local reply = redis.pcall('HSET', meta, 'format', ARGV[1])
  if type(reply) ~= 'table' then return false end
  if not string.find(reply.err, '^OOM') then error(reply) end
  redis.call('HDEL', meta, 'no such field')
  redis.call('HSET', meta, 'format', ARGV[1])
  return true
end
