-- Records what a model's engines refuse, for every process.
-- In:  engines (ids), entry ("QUIRK MODEL")

local call, registry = require('call'), require('registry')
local prefix, args = call.prefix, call.args

for _, id in ipairs(args.engines) do
  if redis.call('SADD', prefix .. 'quirks:' .. id, args.entry) == 1 then registry.announce() end
end
return '{}'
