-- Each user's recent requests, newest first: all of the last two days up to a bound, and the last
-- few until a week after the latest.

local call = require('call')
local prefix = call.prefix
local receipts = {}

local FEWEST, MOST, KEPT_SECONDS = 50, 20000, 2 * 86400
local TRIMMED_EVERY = 16 -- receipts, so that most requests pay nothing for it
local NAME = '"person":"([^"]*)'

local function trim(key, length)
  if length > MOST then return redis.call('LTRIM', key, 0, MOST - 1) end
  if length <= FEWEST or length % TRIMMED_EVERY ~= 0 then return end
  -- Halves its way to the first that is too old.
  local kept, dropped = FEWEST, length
  while kept < dropped do
    local middle = math.floor((kept + dropped) / 2)
    local time = tonumber(redis.call('LINDEX', key, middle):match('"time":(%d+)')) or 0
    if time + KEPT_SECONDS < call.now / 1000 then
      dropped = middle
    else
      kept = middle + 1
    end
  end
  redis.call('LTRIM', key, 0, kept - 1)
end

-- Behind a front end, it also goes to the list of the `actor`, which others' requests cannot push
-- it out of.
function receipts.add(user_id, receipt, actor)
  if receipt == '' then return end -- a batch's rows have none
  for _, id in ipairs({ user_id, actor }) do
    local key = prefix .. 'receipts:' .. id
    trim(key, redis.call('LPUSH', key, receipt))
    call.renew(key, '604800')
  end
end

-- Takes a person's receipts out of their front end's list. Their own list tells their name there.
function receipts.remove_person(front_end, actor)
  local key, own = prefix .. 'receipts:' .. front_end, prefix .. 'receipts:' .. actor
  local latest = redis.call('LINDEX', own, 0)
  local person = latest and cjson.decode(latest).person
  if not person then return end
  local all, ends_in = redis.call('LRANGE', key, 0, -1), redis.call('PTTL', key)
  local start = latest:match(NAME)
  redis.call('DEL', key)
  for _, receipt in ipairs(all) do
    -- Decoding each of them would hold Redis for long, so the start of the name is compared first.
    local is_theirs = receipt:match(NAME) == start and cjson.decode(receipt).person == person
    if not is_theirs then redis.call('RPUSH', key, receipt) end
  end
  if ends_in > 0 then redis.call('PEXPIRE', key, ends_in) end
end

local versions = {} -- by user; the requests of one call often have the same

-- The version of the user's account, or false if it has been deleted.
function receipts.version_of(user_id)
  versions[user_id] = versions[user_id] or redis.call('HGET', prefix .. 'versions', user_id)
  return versions[user_id]
end

function receipts.is_stale(request)
  return request.version and receipts.version_of(request.user) ~= request.version
end

return receipts
