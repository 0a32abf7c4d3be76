-- Keeps a response. To make room, the user's own oldest go first, and then anyone's.
-- In:  user, id, milliseconds, user_bytes, total_bytes; ARGV[4] is the output, ARGV[5] the input
-- Out: too_large, if it alone passes a limit
-- The two parts end apart: item references renew only outputs, so the large inputs go first.
-- Sent twice, it keeps it once.

local call, responses = require('call'), require('responses')
local prefix, args, now = call.prefix, call.args, call.now

local OVERHEAD = 256 -- bytes of keys and indexes, so that tiny responses are bounded too

local function make_room(index, name, limit)
  while responses.kept_bytes(name) > limit do
    local oldest = redis.call('ZRANGE', index, 0, 0)[1]
    if not oldest then return end
    responses.forget(oldest)
  end
end

for _, ended in ipairs(redis.call('ZRANGEBYSCORE', prefix .. 'responses', '-inf', now, 'LIMIT', 0, 100)) do
  responses.forget(ended)
end
local start, size = args.user .. ':' .. args.id, #ARGV[4] + #ARGV[5] + 2 * OVERHEAD
if size > math.min(args.user_bytes, args.total_bytes) then return cjson.encode({too_large = true}) end
if responses.kept_bytes(start .. ':output') == 0 then
  make_room(prefix .. 'responses:' .. args.user, args.user, args.user_bytes - size)
  make_room(prefix .. 'responses', 'all', args.total_bytes - size)
  for entry, text in pairs({[start .. ':output'] = ARGV[4], [start .. ':input'] = ARGV[5]}) do
    redis.call('SET', prefix .. 'response:' .. entry, text)
    responses.count_bytes(entry, #text + OVERHEAD)
    responses.keep_for(entry, args.milliseconds)
  end
end
return '{}'
