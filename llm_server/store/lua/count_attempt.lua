-- Counts one attempt, such as a failed sign-in, in a window that the first attempt opens.
-- In:  id, name, limit, window (ms)
-- Out: wait (ms), if the limit is passed
-- Sent twice, it counts once.

local call = require('call')
local prefix, args = call.prefix, call.args

local key = prefix .. 'attempt_ids:' .. args.name
if redis.call('SISMEMBER', key, args.id) == 1 then return '{}' end
local count = redis.call('SCARD', key)
if count >= args.limit then return cjson.encode({ wait = math.max(redis.call('PTTL', key), 1) }) end
redis.call('SADD', key, args.id)
if count == 0 then redis.call('PEXPIRE', key, args.window) end
return '{}'
