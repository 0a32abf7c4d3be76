-- Records what the caller sees of an engine, and that it runs jobs for it.
-- In:  id, name, pool, slots, reserved, idle_slots, kv_tokens, ram_tokens, layout, long_prompts,
--      paced, prices, up, card (JSON, kept as it is), lease (ms)
-- An engine that has not answered the caller yet keeps the models and the size that it was
-- last seen with.
-- It is up while any worker says so. A new failure makes them all say so again, so that a dead
-- engine is closed at once, and one that only the caller cannot reach is closed only briefly.

local call = require('call')
local dispatch = require('dispatch')
local records = require('records')
local registry = require('registry')
local prefix, caller, args, now = call.prefix, call.caller, call.args, call.now

local LAST_SEEN = 'pool card slots reserved idle_slots kv_tokens ram_tokens layout paced prices'

local published = registry.read()
local old = published[args.id]
local record = args
record.workers = old and old.workers or {}
if record.workers[caller] and not record.up then
  for process in pairs(record.workers) do
    record.workers[process] = false
  end
end
record.workers[caller] = record.up
if old and (record.pool == '' or (not record.up and registry.is_up(record))) then
  for name in LAST_SEEN:gmatch('%S+') do
    record[name] = old[name]
  end
elseif old then
  if old.card ~= record.card then registry.note_former_models(old, true, record) end
  if old.pool ~= record.pool then registry.leave_pool(old) end
end
for id, other in pairs(published) do
  if id ~= record.id and other.name == record.name and other.left_at then
    registry.forget(other, record.pool ~= '') -- the same engine, before its address changed
  end
end
redis.call('ZADD', prefix .. 'processes', now + args.lease, caller)
registry.write(record)
dispatch.run()
return records.finish({})
