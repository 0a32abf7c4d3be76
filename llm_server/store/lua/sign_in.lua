-- Reads a key with its user, as of one moment.
-- In:  key (its id)
-- Out: key, user (both JSON, or false), version

local call = require('call')
local prefix, args = call.prefix, call.args

local key = redis.call('HGET', prefix .. 'keys', args.key)
local user_id = key and cjson.decode(key).user
return cjson.encode({
  key = key,
  user = key and redis.call('HGET', prefix .. 'users', user_id),
  version = key and redis.call('HGET', prefix .. 'versions', user_id),
})
