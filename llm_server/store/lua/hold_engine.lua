-- Pauses, drains or resumes the engines of one name. A hold outlasts restarts.
-- In:  name, and hold (pause or drain) with message, or neither

local call, dispatch, records, registry = require('call'), require('dispatch'), require('records'), require('registry')
local prefix, args = call.prefix, call.args

if args.hold then
  redis.call('HSET', prefix .. 'holds', args.name, ARGV[3])
else
  redis.call('HDEL', prefix .. 'holds', args.name)
end
for _, record in pairs(registry.read()) do
  if record.name == args.name then registry.write(record) end
end
dispatch.run()
return records.finish({})
