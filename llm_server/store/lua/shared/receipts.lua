-- Each user's most recent requests, newest first, kept for a week.

local call = require('call')
local prefix = call.prefix
local receipts = {}

function receipts.add(user_id, receipt)
  if receipt == '' then return end -- the request goes on, under another ticket
  local key = prefix .. 'receipts:' .. user_id
  redis.call('LPUSH', key, receipt)
  redis.call('LTRIM', key, '0', '49')
  redis.call('EXPIRE', key, '604800')
end

function receipts.is_stale(request)
  return request.version and redis.call('HGET', prefix .. 'versions', request.user) ~= request.version
end

return receipts
