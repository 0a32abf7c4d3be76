-- Has every host move one account's files to another, or delete them.
-- In:  owner, heir ('' to delete)
-- Sent twice, the second finds no files to move.

local args = require('call').args

require('handovers').add(args.owner, args.heir)
return '{}'
