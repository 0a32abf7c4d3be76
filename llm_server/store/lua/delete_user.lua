-- Deletes an account with its names, identity, keys, receipts, networks, kept responses and
-- counters, and has every host delete its files. rebook_usage.lua then takes its usage.
-- In:  user (id); on_models (the ids of its scopes there); and scope, if it is a front end's person
-- Its limit counters stay while a request of its own is live, and then expire.

local call = require('call')
local names = require('names')
local records = require('records')
local responses = require('responses')
local prefix, args, today = call.prefix, call.args, call.today

local record = names.record_of(args.user)
if not record then return '{}' end

local function delete_scope(id)
  local scope = records.scope(id)
  for lane in pairs(scope.lanes) do
    redis.call('DEL', prefix .. 'conversations:' .. lane:match(':(.*)') .. ':' .. id)
  end
  if scope.running + scope.waiting == 0 then redis.call('DEL', prefix .. 'state:' .. id) end
  redis.call('DEL', prefix .. 'receipts:' .. id)
  for day = today - 31, today do
    redis.call('HDEL', prefix .. 'spending', day .. ' ' .. id)
  end
end

for _, id in ipairs(redis.call('SMEMBERS', prefix .. 'user_keys:' .. args.user)) do
  local key = cjson.decode(redis.call('HGET', prefix .. 'keys', id) or '{}')
  if not (key.session or key.declared) then redis.call('SADD', prefix .. 'ended_keys', id) end
  redis.call('HDEL', prefix .. 'keys', id)
  for day = today - 8, today do
    redis.call('DEL', prefix .. 'networks:' .. day .. ':' .. id)
  end
  delete_scope('key:' .. id)
end
for day = today - 8, today do
  redis.call('DEL', prefix .. 'networks:' .. day .. ':page-' .. args.user)
end
for _, entry in ipairs(redis.call('ZRANGE', prefix .. 'responses:' .. args.user, 0, -1)) do
  responses.forget(entry)
end
names.free(args.user)
require('people').account_changed(args.user, record)
for _, identity in pairs({ record.identity and record.identity.id, record.parted_identity }) do
  if redis.call('HGET', prefix .. 'identities', identity) == args.user then
    redis.call('HDEL', prefix .. 'identities', identity)
  end
end
for _, hash in ipairs({ 'sign_in_tokens', 'users', 'versions' }) do
  redis.call('HDEL', prefix .. hash, args.user)
end
redis.call('ZREM', prefix .. 'rechecks', args.user)
redis.call('DEL', prefix .. 'user_keys:' .. args.user, prefix .. 'responses_evicted:' .. args.user)
if args.scope then require('receipts').remove_person(record.front_end, args.scope) end
for _, id in ipairs(args.on_models) do
  delete_scope(id)
end
for _, id in ipairs({ args.user, args.scope, args.scope and args.scope .. ':search' }) do
  delete_scope(id)
end
require('handovers').add(args.user, '')
return '{}'
