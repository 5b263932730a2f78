-- ARGV[2]: the gap that counts as an outage. ARGV[3]: the age at which commits leave the log.
local seen, up_since = unpack(redis.call('HMGET', meta, 'seen', 'up_since'))
if not seen or now - seen > tonumber(ARGV[2]) then up_since = now end
redis.call('HSET', meta, 'format', ARGV[1], 'seen', digits(now), 'up_since', digits(up_since))
redis.call('XTRIM', log, 'MINID', digits(now - ARGV[3]))
return {now, tonumber(up_since)}
