-- Deletes a user with their identity, keys, usage, receipts, networks and kept responses.
-- In:  user (id)
-- Their limit counters stay while a request of theirs is live, and then expire.

local call, records, responses = require('call'), require('records'), require('responses')
local prefix, args, today = call.prefix, call.args, call.today

for _, id in ipairs(redis.call('SMEMBERS', prefix .. 'user_keys:' .. args.user)) do
  redis.call('HDEL', prefix .. 'keys', id)
  for day = today - 8, today do redis.call('DEL', prefix .. 'networks:' .. day .. ':' .. id) end
end
local first = tonumber(redis.call('ZRANGE', prefix .. 'usage_index', 0, 0, 'WITHSCORES')[2]) or today
for day = first, today do
  redis.call('DEL', prefix .. 'usage:' .. day .. ':' .. args.user, prefix .. 'usage_details:' .. day .. ':' .. args.user)
  redis.call('ZREM', prefix .. 'usage_index', day .. ':' .. args.user)
end
for _, entry in ipairs(redis.call('ZRANGE', prefix .. 'responses:' .. args.user, 0, -1)) do responses.forget(entry) end
local record = cjson.decode(redis.call('HGET', prefix .. 'users', args.user) or '{}')
require('people').account_changed(args.user, record)
require('people').forget_new_name(args.user)
local identity = record.identity
if identity then redis.call('HDEL', prefix .. 'identities', identity.id) end
redis.call('HDEL', prefix .. 'sign_in_tokens', args.user)
redis.call('ZREM', prefix .. 'rechecks', args.user)
redis.call('HDEL', prefix .. 'users', args.user)
redis.call('HDEL', prefix .. 'versions', args.user)
redis.call('DEL', prefix .. 'user_keys:' .. args.user, prefix .. 'receipts:' .. args.user)
redis.call('SADD', prefix .. 'batches:deleted', args.user)
redis.call('PEXPIRE', prefix .. 'batches:deleted', 90 * call.DAY)
local user = records.scope(args.user)
for _, lane in pairs(user.lanes) do
  redis.call('DEL', prefix .. 'conversations:' .. lane.pool .. ':' .. args.user)
end
if user.running + user.waiting == 0 then redis.call('DEL', prefix .. 'state:' .. args.user) end
return '{}'
