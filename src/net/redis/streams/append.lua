-- Arguments: keep, the ttl in milliseconds or 0, a life for a new stream, a tag, the channel for a notice or nothing,
-- and the payloads. Returns each new entry's id and label.
local key, life, notices, number, previous = KEYS[1], ARGV[3], ARGV[5], 0, 0
local last = redis.call('XREVRANGE', key, '+', '-', 'COUNT', 1)[1]
if last then
  local label = last[2][1] == 'pubsub' and last[2][2] or ''
  life, number, previous = label:match('^1 (%d+) (%d+) (%d+) %d+$')
  if not life then return {last[1], label} end
end
local expiry = ARGV[2] == '0' and {'PERSIST', key} or {'PEXPIRE', key, ARGV[2]}
local may = redis.acl_check_cmd
if may and not may(unpack(expiry)) then return redis.error_reply('NOPERM this user may not run ' .. expiry[1]) end
if may and notices ~= '' and not may('PUBLISH', notices, '') then
  return redis.error_reply('NOPERM this user may not tell the readers')
end
local added = {}
for i = 6, #ARGV do
  local tag = (ARGV[4] + i) % 4294967296
  local label = string.format('1 %s %.0f %.0f %.0f', life, number + i - 5, tag, previous)
  added[#added + 1] = redis.call('XADD', key, 'MAXLEN', ARGV[1], '*', 'pubsub', label, 'data', ARGV[i])
  added[#added + 1] = label
  previous = tag
  redis.pcall('PUBLISH', key, ARGV[i])
end
redis.call(unpack(expiry))
if notices ~= '' then
  local is_short = #ARGV == 6 and #ARGV[6] <= 8192
  redis.pcall('PUBLISH', notices, is_short and added[1] .. '\n' .. added[2] .. '\n' .. ARGV[6] or '')
end
return added
