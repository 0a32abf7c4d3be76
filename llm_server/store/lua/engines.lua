-- Reads every published engine.
-- Out: engines {id: {card, up, workers, hold, quirks, launch, restart}}, former {model: JSON},
--      version

local call = require('call')
local registry = require('registry')
local prefix = call.prefix

local engines = registry.read()
for _, record in pairs(engines) do
  record.hold = redis.call('HGET', prefix .. 'holds', record.name)
  record.launch = registry.launch_of(record.id)
  record.restart = redis.call('GET', prefix .. 'restart:' .. record.id)
  record.quirks = redis.call('SMEMBERS', prefix .. 'quirks:' .. record.id)
end
local former, flat = {}, redis.call('HGETALL', prefix .. 'former_models')
for i = 1, #flat, 2 do
  former[flat[i]] = flat[i + 1]
end
return cjson.encode({
  engines = engines,
  former = former,
  version = redis.call('GET', prefix .. 'engines_version'),
})
