-- Adds one process's counts to the metrics.
-- In:  counts {sample: amount}, hourly {field: amount} (for the history), id
-- Sent twice, it adds once: a process sends no new counts until its last ones are answered.

local call = require('call')
local hours = require('hours')
local prefix, caller, args, DAY = call.prefix, call.caller, call.args, call.DAY

local last = prefix .. 'counted:' .. caller
if redis.call('GET', last) ~= args.id then
  redis.call('SET', last, args.id, 'PX', DAY)
  for sample, amount in pairs(args.counts) do
    redis.call('HINCRBYFLOAT', prefix .. 'metrics', sample, amount)
  end
  hours.add(args.hourly)
end
return '{}'
