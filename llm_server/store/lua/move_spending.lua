-- Adds what one scope has spent today and in this month to another, and takes it from the first.
-- In: from, to (their ids)
-- Sent twice, the second finds nothing to move.

local call = require('call')
local meter = require('meter')
local records = require('records')
local key, args = call.prefix .. 'spending', call.args

for day = call.today - 31, call.today do
  local amount = redis.call('HGET', key, day .. ' ' .. args.from)
  if amount then
    redis.call('HINCRBY', key, day .. ' ' .. args.to, amount)
    redis.call('HDEL', key, day .. ' ' .. args.from)
  end
end

local from, to = records.scope(args.from), records.scope(args.to)
meter.age(from)
meter.age(to)
-- What its live tickets have reserved stays, since they are settled there.
to.spent, from.spent = to.spent + from.spent - from.held, from.held
to.day_requests, from.day_requests = (to.day_requests or 0) + (from.day_requests or 0), nil
to.earlier, from.earlier = nil, nil
return records.finish({})
