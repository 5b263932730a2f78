-- Reads the log. ARGV[2]: read after this revision, or '' for no commits. ARGV[3]: the limit.
local commits = {}
if ARGV[2] ~= '' and tonumber(ARGV[2]) < head then
  local entries = redis.call('XRANGE', log, ARGV[2] .. '-1', '+', 'COUNT', ARGV[3])
  for number, entry in ipairs(entries) do commits[number] = entry[2][2] end
end
return {head, now, commits}
