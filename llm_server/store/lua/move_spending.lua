-- Adds what one scope has used today to another, and takes it from the first.
-- In: from, to (their ids); with_tokens, to move the main lane's tokens too, for the whole month
-- Sent twice, the second finds nothing to move.

local call = require('call')
local meter = require('meter')
local records = require('records')
local key, args = call.prefix .. 'spending', call.args

local from, to = records.scope(args.from), records.scope(args.to)
meter.age(from)
meter.age(to)
for _, name in ipairs({ 'day_requests', 'audio' }) do
  to[name], from[name] = (to[name] or 0) + (from[name] or 0), nil
end
-- What its live tickets have reserved stays, since they are settled there.
to.idle_spent, from.idle_spent = to.idle_spent + from.idle_spent - from.idle_held, from.idle_held
if not args.with_tokens then return records.finish({}) end

to.spent, from.spent = to.spent + from.spent - from.held, from.held
to.earlier, from.earlier = nil, nil
for day = call.today - 31, call.today do
  local amount = redis.call('HGET', key, day .. ' ' .. args.from)
  if amount then
    redis.call('HINCRBY', key, day .. ' ' .. args.to, amount)
    redis.call('HDEL', key, day .. ' ' .. args.from)
  end
end
return records.finish({})
