-- Starts the tickets that were waiting only for time to pass. A script's `wake_in` says when.

local dispatch, records = require('dispatch'), require('records')

records.read_all_pools()
dispatch.run()
return records.finish({})
