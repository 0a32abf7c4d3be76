-- The log of whose files are to be deleted, or to pass to another account (store/belongings.py).

local call = require('call')
local handovers, LOG = {}, call.prefix .. 'handovers'

function handovers.add(owner, heir)
  local entry = owner .. ' ' .. heir
  local last, last_moment = unpack(redis.call('ZRANGE', LOG, -1, -1, 'WITHSCORES'))
  local moment = math.max(call.now * 1000, (tonumber(last_moment) or 0) + 1)
  if last == entry and moment == last_moment + 1 then return end
  redis.call('ZADD', LOG, ('%.0f'):format(moment), entry)
end

return handovers
