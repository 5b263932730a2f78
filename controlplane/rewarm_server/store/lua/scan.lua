-- ARGV[2], ARGV[3]: the range of keys. ARGV[4], ARGV[5]: the most records and bytes.
local limit, room = tonumber(ARGV[4]), tonumber(ARGV[5])
local keys = redis.call('ZRANGE', index, ARGV[2], ARGV[3], 'BYLEX', 'LIMIT', 0, limit + 1)
local found = {}
for number, key in ipairs(keys) do
  if number > limit or room <= 0 then return {found, 1} end
  local record = redis.call('HGET', records, key)
  found[number] = {key, record}
  room = room - #record
end
return {found, 0}
