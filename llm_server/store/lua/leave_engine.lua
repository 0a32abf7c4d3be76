-- The caller stops taking jobs for an engine. Its running tickets go on.
-- In:  id; forget, if the engine was removed from the config

local call = require('call')
local dispatch = require('dispatch')
local records = require('records')
local registry = require('registry')
local caller, args = call.caller, call.args

registry.remove_worker(caller, args.id)
local record = registry.read()[args.id]
if args.forget and record and record.left_at then registry.forget(record, true) end
dispatch.run()
return records.finish({})
