-- Forgets the engines that were removed from a supervisor's config while it was not running.
-- In:  owner (names the supervisor), names {engine name: true} (those that it has now)

local call = require('call')
local records = require('records')
local registry = require('registry')
local prefix, args = call.prefix, call.args

local key = prefix .. 'engine_names'
local before = cjson.decode(redis.call('HGET', key, args.owner) or '{}')
for _, record in pairs(registry.read()) do
  local is_removed = before[record.name] and not args.names[record.name]
  if is_removed and record.left_at then
    registry.forget(record, true)
    redis.call('HDEL', prefix .. 'holds', record.name)
  end
end
redis.call('HSET', key, args.owner, cjson.encode(args.names))
return records.finish({})
