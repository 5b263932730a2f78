-- Returns a page of records, and 1 if there are more.
-- ARGV[2], ARGV[3]: the range of keys. ARGV[4], ARGV[5]: the limits on records and on bytes.
local limit, bytes_left = tonumber(ARGV[4]), tonumber(ARGV[5])
local keys = redis.call('ZRANGE', index, ARGV[2], ARGV[3], 'BYLEX', 'LIMIT', 0, limit + 1)
local page = {}
for number, key in ipairs(keys) do
  if number > limit or bytes_left <= 0 then return {page, 1} end
  local record = redis.call('HGET', records, key)
  page[number] = {key, record}
  bytes_left = bytes_left - #record
end
return {page, 0}
