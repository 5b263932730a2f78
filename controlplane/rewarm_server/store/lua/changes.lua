-- ARGV[2]: the revision to read behind, or ''. ARGV[3]: the most commits.
local commits = {}
if ARGV[2] ~= '' and tonumber(ARGV[2]) < head then
  local entries = redis.call('XRANGE', log, ARGV[2] .. '-1', '+', 'COUNT', ARGV[3])
  for number, entry in ipairs(entries) do commits[number] = entry[2][2] end
end
return {head, now, commits}
