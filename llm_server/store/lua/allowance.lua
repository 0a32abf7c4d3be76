-- Reads what is left of a caller's limits, and what else changes when their request is settled. It
-- is one script, so that a report never shows a request as both running and ended.
-- In:  user, key, limits, key_limits, scopes (as in a ticket)
-- Out: left {requests, tokens, day, week, month, idle_day: [limit, remaining, ms until whole]},
--      running, waiting, today, usage (the fields of today's hash), receipts (the last 50, as JSON
--      text)

local call = require('call')
local meter = require('meter')
local records = require('records')
local prefix, args, today = call.prefix, call.args, call.today

local user, usage = records.scope(args.user), {}
local flat = redis.call('HGETALL', prefix .. 'usage:' .. today .. ':' .. args.user)
for i = 1, #flat, 2 do
  usage[flat[i]] = flat[i + 1]
end
return cjson.encode({
  left = meter.allowance(args),
  running = user.running,
  waiting = user.waiting,
  today = today,
  usage = usage,
  receipts = redis.call('LRANGE', prefix .. 'receipts:' .. args.user, '0', '49'),
})
