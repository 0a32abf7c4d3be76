-- Notes that a front end has named a person. They are kept in `people`, and forgotten again, unless
-- staff change their account, which puts it in `users`.
-- In:  user (id), record (as a newcomer's)
-- Out: record; or nothing, if they are new and their name is taken

local call = require('call')
local names = require('names')
local prefix, args = call.prefix, call.args

local FORGET_AFTER, MOST_PEOPLE = 30 * call.DAY, 20000

local account = redis.call('HGET', prefix .. 'users', args.user)
if account then return cjson.encode({ record = account }) end
local people, seen = prefix .. 'people', prefix .. 'people_seen'
local record = redis.call('HGET', people, args.user) or args.record
local kept, new = cjson.decode(record), cjson.decode(args.record)
if not names.record_of(args.user) then
  if names.are_taken(new) then return '{}' end
  names.take(new)
end
local has_new_label = (new.label or '') ~= '' and new.label ~= kept.label
if has_new_label or new.tier ~= kept.tier then
  kept.tier, kept.label = new.tier, has_new_label and new.label or kept.label
  record = cjson.encode(kept)
end
redis.call('HSET', people, args.user, record)
redis.call('ZADD', seen, call.now, args.user)
for _ = 1, 2 do -- more than are added, so that it shrinks too
  local oldest, moment = unpack(redis.call('ZRANGE', seen, 0, 0, 'WITHSCORES'))
  if tonumber(moment) > call.now - FORGET_AFTER and redis.call('ZCARD', seen) <= MOST_PEOPLE then
    break
  end
  redis.call('ZREM', seen, oldest)
  names.free(oldest)
  redis.call('HDEL', people, oldest)
end
return cjson.encode({ record = record })
