-- What a change to the account of a person behind a front end needs, beside that account.

local call = require('call')
local people, prefix = {}, call.prefix

-- Called when an account is written or deleted. Processes cache a front end's people until the
-- front end's version changes, so this changes the version of each front end that the account uses.
-- It also removes the account from `people`.
function people.account_changed(user_id, record)
  local passing = redis.call('HGET', prefix .. 'people', user_id)
  local front_ends = record.front_ends or {}
  front_ends[#front_ends + 1] = record.front_end
    or passing and cjson.decode(passing).front_end
    or nil
  for _, id in ipairs(front_ends) do
    local version = redis.call('HGET', prefix .. 'versions', id)
    if version then
      redis.call('HSET', prefix .. 'versions', id, redis.sha1hex(version):sub(1, 16))
      redis.call('PUBLISH', prefix .. 'all', 'account ' .. id)
    end
  end
  redis.call('HDEL', prefix .. 'people', user_id)
  redis.call('ZREM', prefix .. 'people_seen', user_id)
end

return people
