-- Counts one attempt, such as a failed sign-in, in a window that the first attempt opens.
-- In:  name, limit, window (ms)
-- Out: wait (ms), if the limit is passed
--#include state

local key = prefix .. 'attempts:' .. args.name
local count = redis.call('INCR', key)
if count == 1 then redis.call('PEXPIRE', key, args.window) end
return cjson.encode({wait = count > args.limit and redis.call('PTTL', key) or nil})
