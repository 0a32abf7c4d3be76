-- Keeps responses that a conversation still uses for longer, or forgets them.
-- In:  user, ids ("ID:PART"), milliseconds (0 forgets)

local call = require('call')
local responses = require('responses')
local prefix, args = call.prefix, call.args

for _, id in ipairs(args.ids) do
  local entry = args.user .. ':' .. id
  if args.milliseconds == 0 then
    responses.forget(entry)
  elseif redis.call('EXISTS', prefix .. 'response:' .. entry) == 1 then
    responses.keep_for(entry, args.milliseconds)
  end
end
return '{}'
