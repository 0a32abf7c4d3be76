-- Makes the live queue one of this release's version, if no other release is using it.
-- Out: ours

return cjson.encode({ ours = require('version').take_over() })
