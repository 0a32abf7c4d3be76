-- Writes a user and some of their keys, if nobody else has since the caller read them.
-- In:  user (id), record, keys {id: record}, expected (version; '' for a new user), version,
--      remove (key ids), and invite (id), to take one of its uses
-- Out: conflict | name_taken | no_invite | identity_taken | nothing
-- The new version makes every process read this user's keys again. Sent twice, it writes once.

local call = require('call')
local names = require('names')
local people = require('people')
local prefix, args = call.prefix, call.args

require('records') -- which refuses while an earlier release runs: that would misread the record
local version = redis.call('HGET', prefix .. 'versions', args.user) or ''
if version == args.version then return '{}' end
if version ~= args.expected then return cjson.encode({ conflict = true }) end
local record = cjson.decode(args.record)
if names.are_taken(record) then return cjson.encode({ name_taken = true }) end
local identity = record.identity
local holder = identity and redis.call('HGET', prefix .. 'identities', identity.id)
if holder and holder ~= args.user then
  local theirs = cjson.decode(redis.call('HGET', prefix .. 'users', holder) or '{}').identity
  if theirs and theirs.id == identity.id then return cjson.encode({ identity_taken = true }) end
end
if args.invite then
  local stored = redis.call('HGET', prefix .. 'invites', args.invite)
  local invite = stored and cjson.decode(stored)
  local used = tonumber(redis.call('HGET', prefix .. 'invite_uses', args.invite)) or 0
  if not invite or invite.revoked or used >= invite.uses then
    return cjson.encode({ no_invite = true })
  end
  redis.call('HINCRBY', prefix .. 'invite_uses', args.invite, 1)
end
names.free(args.user)
names.take(record)
people.account_changed(args.user, record)
redis.call('HSET', prefix .. 'users', args.user, args.record)
redis.call('HSET', prefix .. 'versions', args.user, args.version)
if identity then redis.call('HSET', prefix .. 'identities', identity.id, args.user) end
for _, id in ipairs(args.remove) do
  redis.call('HDEL', prefix .. 'keys', id)
  redis.call('SREM', prefix .. 'user_keys:' .. args.user, id)
end
for id, key in pairs(args.keys) do
  redis.call('HSET', prefix .. 'keys', id, key)
  redis.call('SADD', prefix .. 'user_keys:' .. args.user, id)
  local fields = cjson.decode(key)
  if not fields.session then
    redis.call(fields.revoked and 'SADD' or 'SREM', prefix .. 'ended_keys', id)
  end
end
return '{}'
