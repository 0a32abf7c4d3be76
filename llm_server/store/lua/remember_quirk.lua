-- Records what an engine refuses, for every process.
-- In:  engine (id), entry ("QUIRK MODEL")

local call = require('call')
local registry = require('registry')
local prefix, args = call.prefix, call.args

if redis.call('SADD', prefix .. 'quirks:' .. args.engine, args.entry) == 1 then
  registry.announce()
end
return '{}'
