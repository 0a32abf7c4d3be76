-- Starts the tickets that were waiting only for time to pass. A script's `wake_in` says when.

local dispatch = require('dispatch')
local records = require('records')

records.read_all_pools()
dispatch.run()
return records.finish({})
