-- The history's present hour. store/history.py packs it once it is over.

local call = require('call')
local hours = {}

local MOST_FIELDS = 20000 -- with more, no further user is counted. A front end can make up people

function hours.add(counts)
  if not next(counts) then return end
  local hour = math.floor(call.now / 3600000)
  local key = call.prefix .. 'hour:' .. hour
  local is_full = redis.call('HLEN', key) > MOST_FIELDS
  for field, amount in pairs(counts) do
    local is_left_out = is_full and field:find('^user_') and redis.call('HEXISTS', key, field) == 0
    if not is_left_out then redis.call('HINCRBYFLOAT', key, field, amount) end
  end
  redis.call('SADD', call.prefix .. 'open_hours', hour)
end

return hours
