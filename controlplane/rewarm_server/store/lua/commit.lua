-- ARGV[2]: transactions in MessagePack. ARGV[3]: the log's length, or 0 for no log.
-- ARGV[4]: how many replicas the caller will wait for.
-- Returns each transaction's revision, -1 for a conflict, or -2 if Redis is too full for it.
local function conditions_hold(expected, due)
  for key, revision in pairs(expected) do
    local record = redis.call('HGET', records, key)
    if (record and tonumber(string.sub(record, 1, 16)) or 0) ~= revision then return false end
  end
  for _, key in ipairs(due) do
    local deadline = redis.call('ZSCORE', leases, key)
    if not deadline or tonumber(deadline) > now then return false end
  end
  return true
end

local function delete(key)
  redis.call('HDEL', records, key)
  redis.call('ZREM', index, key)
  redis.call('ZREM', leases, key)
end

local function write(writes)
  local parent = head
  head = math.max(head + 1, now)
  local revision = digits(head)
  redis.call('HSET', meta, 'head', revision)
  for key, value in pairs(writes) do
    if not value then
      delete(key)
    elseif redis.call('HSET', records, key, revision .. value) == 1 then
      redis.call('ZADD', index, '0', key)
    end
  end
  if ARGV[3] ~= '0' then
    redis.call('XADD', log, 'MAXLEN', '~', ARGV[3], revision .. '-0',
      'commit', cmsgpack.pack({parent, head, writes}))
  end
end

local full = is_full()
-- A retry may find its write already applied, and write nothing. WAIT must still cover that write.
if ARGV[4] ~= '0' then redis.call('HSET', meta, 'awaited', digits(now)) end

local results = {}
for number, transaction in ipairs(cmsgpack.unpack(ARGV[2])) do
  local expected, due, writes, ttls, amounts, is_allowed_when_full = unpack(transaction)
  if not conditions_hold(expected, due) then
    results[number] = -1
  elseif full and not is_allowed_when_full then
    results[number] = -2
  else
    if next(writes) then write(writes) end
    for key, ttl in pairs(ttls) do
      if ttl then
        redis.call('ZADD', leases, digits(now + ttl), key)
      else
        redis.call('ZREM', leases, key)
      end
    end
    for key, amount in pairs(amounts) do
      if redis.call('HINCRBY', counts, key, amount) == 0 then
        redis.call('HDEL', counts, key)
        delete(key)
      end
    end
    results[number] = head
  end
end
return results
