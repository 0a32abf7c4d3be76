-- Adds to the history what an engine has found in its cache in RAM since this was last called.
-- In:  engine, field, total (the engine's own count of tokens, since its start)
-- Every worker sends the same count, so only its growth is added.

local call = require('call')
local hours = require('hours')
local args, key = call.args, call.prefix .. 'ram_hits:' .. call.args.engine

local last = tonumber(redis.call('GET', key))
-- A count that is only late is not so far behind.
local has_restarted = last and args.total < last / 2
if last and args.total <= last and not has_restarted then return '{}' end
redis.call('SET', key, ('%d'):format(args.total), 'PX', 7 * call.DAY)
if last then hours.add({ [args.field] = has_restarted and args.total or args.total - last }) end
return '{}'
