-- Hands a job to a worker process.
-- In:  id, worker, engine; ARGV[4] is the job
-- Out: heard, false if that worker is not listening (then nothing is stored)
-- Sent twice, it offers once.

local call = require('call')
local prefix = call.prefix
local caller = call.caller
local args = call.args
local done_key = call.done_key
local first_time = call.first_time

if redis.call('SISMEMBER', done_key, args.id) == 1 then return cjson.encode({ heard = true }) end
local message = 'job ' .. args.id .. ' ' .. args.engine .. ' ' .. caller
local heard = redis.call('PUBLISH', prefix .. 'inbox:' .. args.worker, message) > 0
if heard then
  first_time(args.id)
  redis.set_repl(redis.REPL_NONE) -- keeps prompts out of the append-only file and the replicas
  redis.call('SET', prefix .. 'job:' .. args.id, ARGV[4], 'EX', 10)
end
return cjson.encode({ heard = heard })
