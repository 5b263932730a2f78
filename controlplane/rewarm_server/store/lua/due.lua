-- ARGV[2]: the most keys.
return redis.call('ZRANGE', leases, '-inf', digits(now), 'BYSCORE', 'LIMIT', 0, ARGV[2])
