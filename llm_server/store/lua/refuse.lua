-- Writes the receipt of a request that was never admitted. It replaces the one before it if that
-- was the same refusal, and counts it in `repeats`.
-- In:  user, actor and account (behind a front end), version, count (of the refusals that it stands
--      for); ARGV[4] is the receipt; key, limits, key_limits and scopes (as in a ticket), if `left`
--      is wanted
-- Out: stale, if the caller judged the request by an old record of its key; else left (see
--      allowance.lua)
-- Sent twice, it writes once.

local call = require('call')
local meter = require('meter')
local receipts = require('receipts')
local prefix, args, now, first_time = call.prefix, call.args, call.now, call.first_time

local function kind_of(receipt)
  local cause = (receipt.cause or ''):gsub('%d+', '')
  return not receipt.prompt_tokens
    and table.concat({ receipt.route, cause, receipt.key_id or '', receipt.person or '' }, ' ')
end

if receipts.is_stale(args) then return cjson.encode({ stale = true }) end
if not first_time(redis.sha1hex(ARGV[4])) then return '{}' end

local key = prefix .. 'refusals:' .. math.floor(now / 3600000)
redis.call('ZINCRBY', key, args.count, args.account or args.user)
redis.call('EXPIRE', key, 7200)
local text, new = ARGV[4], cjson.decode(ARGV[4])
for _, id in ipairs({ args.user, args.actor }) do
  local list, count = prefix .. 'receipts:' .. id, args.count
  local latest = redis.call('LINDEX', list, 0)
  local last = latest and cjson.decode(latest)
  if last and new.cause and kind_of(new) == kind_of(last) then
    redis.call('LPOP', list)
    count = count + 1 + (last.repeats or 0)
  end
  receipts.add(id, count > 1 and ('%s,"repeats":%d}'):format(text:sub(1, -2), count - 1) or text)
end
return cjson.encode({ left = args.limits and meter.allowance(args) })
