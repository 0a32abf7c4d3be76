-- Who is light, and so served as chat is: a user whose recent GPU time is within their fair share.
--
-- GPU time becomes a user's `debt`. All debts together are paid off at LIGHT_SHARE of the pool's
-- time, divided by weight among those who have one, so what one user leaves goes to the others. The
-- pool's `paid` is how much that has come to for a weight of 1, and a debt is stored as the value
-- of `paid` at which it is gone. No debt falls below zero, so a pause earns nothing.

local call = require('call')
local conversations = require('conversations')
local maths = require('maths')
local N = require('numbers')
local prices = require('prices')
local records = require('records')
local light, prefix, now = {}, call.prefix, call.now

-- Brings the pool's `paid` up to the present, and returns it.
local function paid(pool)
  local key = prefix .. 'debtors:' .. pool.name
  local seconds = (now - pool.paid_at) / 1000 * N.LIGHT_SHARE * records.open_engines(pool)
  pool.paid_at = now
  while seconds > 0 and pool.debtors_weight > 0 do
    local first, gone_at = unpack(redis.call('ZRANGE', key, '0', '0', 'WITHSCORES'))
    if not first then
      pool.debtors_weight = 0
      break
    end
    local needed = math.max(gone_at - pool.paid, 0) * pool.debtors_weight
    pool.paid = pool.paid + math.min(needed, seconds) / pool.debtors_weight
    seconds = seconds - needed
    if seconds >= 0 then
      redis.call('ZREM', key, first)
      pool.debtors_weight = pool.debtors_weight - tonumber(first:match('%S+'))
    end
  end
  pool.paid = pool.paid + math.max(seconds, 0)
  return pool.paid
end

local function debt_of(record, name, ticket)
  return math.max((record[name] or 0) - paid(records.pool(ticket.pool)), 0) * ticket.weight
end

-- Changes the debt `name`. A ticket takes back no more than it has added, or a request that was
-- priced too high could wipe out the debt of others.
local function add_to_debt(record, name, ticket, seconds)
  local before, added = debt_of(record, name, ticket), ticket[name] or 0
  local after = maths.clamp(before + math.max(seconds, -added), 0, N.MOST_DEBT)
  record[name] = records.pool(ticket.pool).paid + after / ticket.weight
  ticket[name] = math.max(added + after - before, 0)
  return record[name]
end

-- Sets the GPU time that the ticket adds to the debt of whoever sent it. A front end's people each
-- have their own. So that together they get no more than one user, all light work is also a debt of
-- the front end.
function light.set_use(ticket, used)
  local seconds = used - (ticket.used or 0)
  if ticket.lane ~= 'main' or seconds == 0 then return end
  ticket.used = used
  local pool, standing = records.pool(ticket.pool), records.standing_of(ticket)
  local gone_at = add_to_debt(records.habits_of(ticket), 'debt', ticket, seconds)
  if ticket.light then add_to_debt(standing, 'light_debt', ticket, seconds) end
  gone_at = math.max(gone_at, standing.light_debt or 0)
  local key, member = prefix .. 'debtors:' .. pool.name, ticket.weight .. ' ' .. ticket.user
  pool.debtors_weight = pool.debtors_weight
    + redis.call('ZADD', key, gone_at, member) * ticket.weight
end

function light.note_chatting(ticket)
  local key = prefix .. 'chatting:' .. ticket.pool
  redis.call('ZREMRANGEBYSCORE', key, '-inf', now - N.CHATTING)
  redis.call('ZADD', key, now, ticket.person or ticket.user)
  redis.call('PEXPIRE', key, N.CHATTING)
end

function light.chatters(pool_name)
  return redis.call('ZCOUNT', prefix .. 'chatting:' .. pool_name, now - N.CHATTING, '+inf')
end

-- The reserve is for a newcomer's short question, so a request that may stay long gets less of it.
local function share_of_reserve(ticket, own, open)
  if not ticket.is_short or open > N.FEW_OPEN then return 0 end
  local forced = ticket.least_output or 0
  if math.max(forced, math.min(own.peak_output or 0, ticket.output)) > N.LONG_REPLY then
    return 0
  end
  local may_be_long = math.max(forced, own.peak_output and 0 or ticket.output) >= N.UNKNOWN_REPLY
  return (may_be_long or open > 1) and 0.5 or 1
end

-- Prices a live ticket, and decides whether it is light. The burst is shared among a user's open
-- requests, since each may be followed by another. That finds a script out with its first few.
function light.classify(ticket)
  ticket.price = prices.expected(ticket, ticket.parts)
  ticket.light, ticket.is_short, ticket.reserve_share = nil, nil, nil
  if ticket.lane ~= 'main' or ticket.width == 0 then return end
  local own, open = records.habits_of(ticket), records.live_tickets(ticket)
  local was_light = own.is_light
  own.is_light = debt_of(own, 'debt', ticket) + ticket.price <= N.BURST / open
    and debt_of(records.standing_of(ticket), 'light_debt', ticket) + ticket.price <= N.BURST
  if own.is_light then
    ticket.light, ticket.is_short = true, conversations.prompt_tokens(ticket) <= N.RESERVE or nil
    ticket.reserve_share = share_of_reserve(ticket, own, open)
    light.note_chatting(ticket)
    -- It counts from now, or any number of tickets could wait as light ones.
    light.set_use(ticket, ticket.price)
    ticket.light_order =
      math.floor(math.max(own.debt or 0, records.standing_of(ticket).light_debt or 0) * 1000)
  elseif was_light then
    redis.call('ZREM', prefix .. 'chatting:' .. ticket.pool, ticket.person or ticket.user)
  end
end

return light
