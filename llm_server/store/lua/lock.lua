-- Takes, renews or frees a lock. Only the holder's token can renew or free it, so a holder that
-- stalled past its time cannot touch the next one's lock.
-- In:  name, token, step (take, renew or free), milliseconds
-- Out: owned

local call = require('call')
local prefix, args = call.prefix, call.args

local key = prefix .. args.name
local holder = redis.call('GET', key)
local owned = holder == args.token or (not holder and args.step == 'take')
if owned and args.step == 'free' then
  redis.call('DEL', key)
elseif owned then
  redis.call('SET', key, args.token, 'PX', args.milliseconds)
end
return cjson.encode({ owned = owned })
