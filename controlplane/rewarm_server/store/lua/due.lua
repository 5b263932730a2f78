-- Returns the keys whose leases have expired, oldest first. ARGV[2]: the limit.
return redis.call('ZRANGE', leases, '-inf', digits(now), 'BYSCORE', 'LIMIT', 0, ARGV[2])
