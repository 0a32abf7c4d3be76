-- Each user's most recent requests, newest first, kept for a week.

local call = require('call')
local prefix = call.prefix
local receipts = {}

-- Behind a front end, it also goes to the list of the `actor`, which others' requests cannot push it out of.
function receipts.add(user_id, receipt, actor)
  if receipt == '' then return end -- a batch's rows have none
  for _, id in ipairs({user_id, actor}) do
    local key = prefix .. 'receipts:' .. id
    redis.call('LPUSH', key, receipt)
    redis.call('LTRIM', key, '0', '49')
    call.renew(key, '604800')
  end
end

local versions = {} -- by user; the requests of one call often have the same

-- The version of the user's account, or false if it has been deleted.
function receipts.version_of(user_id)
  versions[user_id] = versions[user_id] or redis.call('HGET', prefix .. 'versions', user_id)
  return versions[user_id]
end

function receipts.is_stale(request)
  return request.version and receipts.version_of(request.user) ~= request.version
end

return receipts
