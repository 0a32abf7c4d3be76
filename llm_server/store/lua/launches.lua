-- Records what a supervisor says of the engines that it launches, and tells it what waits for them.
-- In:  {engine id: {status (JSON, kept as it is), restart (the last request that it has seen)}}
-- Out: demands {engine id: the fields of Demand in store/registry.py}
-- It writes only when something has changed, since it is called several times a second.

local call = require('call')
local dispatch = require('dispatch')
local records = require('records')
local registry = require('registry')
local prefix, args, now = call.prefix, call.args, call.now

local KEEP = 3600000

local published, demands, changed = registry.read(), {}, false
for id, given in pairs(args) do
  local key, restart_key = prefix .. 'launch:' .. id, prefix .. 'restart:' .. id
  if registry.launch_of(id) ~= given.status then
    redis.call('SET', key, given.status, 'PX', KEEP)
    if published[id] then registry.write(published[id]) end
    changed = true
  elseif redis.call('PTTL', key) < KEEP / 2 then
    redis.call('PEXPIRE', key, KEEP)
  end
  if given.restart == redis.call('GET', restart_key) then redis.call('DEL', restart_key) end
end
if changed then dispatch.run() end
for id in pairs(args) do
  local own_pool = published[id] and published[id].pool ~= '' and records.pool(published[id].pool)
  local demand = own_pool
      and own_pool.engines[id]
      and {
        running = own_pool.engines[id].used,
        waiting = own_pool.waiting,
        idle_waiting = own_pool.idle_waiting,
        idle_seconds = (now - own_pool.granted_at) / 1000,
      }
    or {}
  demand.restart = redis.call('GET', prefix .. 'restart:' .. id) or nil
  demands[id] = demand
end
return changed and records.finish({ demands = demands }) or cjson.encode({ demands = demands })
