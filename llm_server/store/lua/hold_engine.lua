-- Pauses, drains, stops or resumes the engines of one name. A hold outlasts restarts.
-- In:  name; and for a hold: hold (pause, drain or stop), message, and perhaps ends (seconds)

local call = require('call')
local dispatch = require('dispatch')
local records = require('records')
local registry = require('registry')
local args = call.args

registry.set_hold(args.name, args.hold and ARGV[3])
dispatch.run()
return records.finish({})
