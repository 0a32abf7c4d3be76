-- Keeps a response. Room is made at the cost of its own user, or of whoever has most.
-- Turns that a later response has continued go first, and then the oldest.
-- In:  user, id, milliseconds, user_bytes, total_bytes, continued (an id);
--      ARGV[4] is the output, ARGV[5] the input
-- Out: too_large, if it alone passes a limit
-- The two parts end apart: item references renew only outputs, so the large inputs go first.
-- Sent twice, it keeps it once.

local call = require('call')
local responses = require('responses')
local prefix, args, now = call.prefix, call.args, call.now

local OVERHEAD = 256 -- bytes of keys and indexes, so that tiny responses are bounded too

local REMEMBERED = 1000 -- of a user's evicted responses, so that an error can name the cause

local function first_of(index)
  return redis.call('ZRANGE', prefix .. index, 0, 0)[1]
end

-- Returns whether there was one.
local function evict_one(user)
  local entry = first_of('responses_continued:' .. user) or first_of('responses:' .. user)
  if not entry then return false end
  responses.forget(entry)
  local evicted = prefix .. 'responses_evicted:' .. user
  redis.call('ZADD', evicted, now, entry:match(':(.*):'))
  redis.call('ZREMRANGEBYRANK', evicted, 0, -REMEMBERED - 1)
  redis.call('PEXPIRE', evicted, args.milliseconds)
  return true
end

local function largest_user()
  return redis.call('ZREVRANGE', prefix .. 'response_users', 0, 0)[1]
    or (first_of('responses') or ''):match('^[^:]*')
end

for _, ended in
  ipairs(redis.call('ZRANGEBYSCORE', prefix .. 'responses', '-inf', now, 'LIMIT', 0, 100))
do
  responses.forget(ended)
end
local start, size = args.user .. ':' .. args.id, #ARGV[4] + #ARGV[5] + 2 * OVERHEAD
if size > math.min(args.user_bytes, args.total_bytes) then
  return cjson.encode({ too_large = true })
end
if responses.kept_bytes(start .. ':output') == 0 then
  -- Only its input: item references may still use its output.
  local continued = args.continued and args.user .. ':' .. args.continued .. ':input'
  if continued and responses.kept_bytes(continued) > 0 then
    redis.call('ZADD', prefix .. 'responses_continued:' .. args.user, now, continued)
  end
  repeat
  until responses.kept_bytes(args.user) + size <= args.user_bytes or not evict_one(args.user)
  repeat
  until responses.kept_bytes('all') + size <= args.total_bytes or not evict_one(largest_user())
  for entry, text in pairs({ [start .. ':output'] = ARGV[4], [start .. ':input'] = ARGV[5] }) do
    redis.call('SET', prefix .. 'response:' .. entry, text)
    responses.count_bytes(entry, #text + OVERHEAD)
    responses.keep_for(entry, args.milliseconds)
  end
end
return '{}'
