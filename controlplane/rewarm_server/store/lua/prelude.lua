-- Stands before each script. ARGV[1] is the server's format; times are in microseconds.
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
