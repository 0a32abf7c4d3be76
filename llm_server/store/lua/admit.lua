-- Checks every limit, reserves tokens, puts a ticket in its line, and grants it if a slot is free.
-- In:  ticket, and max_size, max_wait, network, strict, over_quota
-- Out: stale | refused {cause, limit, wait} | output, lane, token_rate, forecast; and `left`
-- A refusal spends nothing. Sent twice, it admits once.
--#include state meter lines dispatch forecast receipts

local USEFUL_OUTPUT = 16 -- an output limit is not lowered below this
local NETWORK_SECONDS = 8 * 86400
local MAX_NETWORKS = 1000

local ticket = args.ticket
if is_stale(ticket) then return finish({stale = true}) end
local earlier = find_ticket(ticket.id)
if earlier then
  return finish({output = earlier.output, lane = earlier.lane, left = allowance(earlier)})
end

local refusal
local function refuse(cause, limit, wait)
  -- The longest wait is the true one; a refusal without a wait is final.
  if not refusal or (wait or math.huge) > (refusal.wait or math.huge) then
    refusal = {cause = cause, limit = limit, wait = wait}
  end
end

local function each_scope(check)
  for i, meter in ipairs(metered_scopes(ticket)) do
    age_meter(meter)
    check(meter, i == 1 and ticket.limits or ticket.key_limits)
  end
end

local asked = ticket.output
local function cost(output) return ticket.prompt + output * ticket.sequences end

-- Lowers the output limit to what is left, and returns the tokens that are still missing.
local function fit(name, limit, used)
  local function output_within(tokens)
    return math.floor((tokens - ticket.prompt) / math.max(ticket.sequences, 1))
  end
  if cost(math.min(asked, 1)) > limit then refuse('never_' .. name, limit) end
  local missing = used + cost(math.min(asked, USEFUL_OUTPUT, output_within(limit))) - limit
  if missing <= 0 then ticket.output = math.min(ticket.output, output_within(limit - used)) end
  return missing
end

local function has_idle_lane()
  for _, engine in pairs(pool(ticket.pool).engines) do
    if engine.slots / 2 >= ticket.slots then return true end
  end
end

local function check_tokens(meter, limits)
  local day, minute = limits.tokens_per_day, limits.tokens_per_minute
  local missing = day and fit('tokens_per_day', day, meter.spent) or 0
  if missing > meter.held then
    refuse('tokens_per_day', day, DAY - now % DAY)
  elseif missing > 0 then
    refuse('tokens_held', day, 1000 * (pool(ticket.pool).hold_seconds or UNMEASURED_HOLD_SECONDS))
  end
  missing = minute and fit('tokens_per_minute', minute, meter.tokens) or 0
  if missing > 0 then refuse('tokens_per_minute', minute, wait_for(meter, TOKENS, missing)) end
end

if not has_open_engine(ticket) then
  return finish({refused = {cause = 'no_engine'}, left = allowance(ticket)})
end
if ticket.lane == 'idle' and not has_idle_lane() then refuse('no_idle_lane') end
if ticket.lane == 'main' and ticket.sequences > 0 then
  each_scope(check_tokens)
  local quota_spent = refusal and (refusal.cause == 'tokens_held' or refusal.cause:find('per_day'))
  if quota_spent and args.over_quota == 'idle' and has_idle_lane() then
    refusal, ticket.lane, ticket.output = nil, 'idle', asked
  end
end
if not refusal and args.strict and ticket.output < asked then refuse('strict', ticket.output) end

local networks = prefix .. 'networks:' .. today .. ':' .. ticket.key
local new_network = args.network and redis.call('SISMEMBER', networks, args.network) == 0
local networks_used = new_network and redis.call('SCARD', networks)
each_scope(function(meter, limits)
  local limit = limits.requests_per_minute
  local excess = limit and meter.requests + 1 - limit or 0
  if excess > 0 then refuse('requests_per_minute', limit, wait_for(meter, REQUESTS, excess)) end
  if new_network and networks_used >= (limits.networks_per_day or math.huge) then
    refuse('networks_per_day', limits.networks_per_day, DAY - now % DAY)
  end
end)
if refusal then return finish({refused = refusal, left = allowance(ticket)}) end

local user, own_pool = scope(ticket.user), pool(ticket.pool)
user.concurrent, user.weight = ticket.limits.concurrent, ticket.weight
ticket.process = caller
if not grant_at_once(ticket) then
  join_line(ticket)
  rank_user(user)
  dispatch()
end

local expected
if not ticket.engine then
  local place, seconds = forecast(ticket)
  expected = seconds
  each_scope(function(holder, limits)
    if holder.waiting > (limits.queued or math.huge) then
      refuse('queued', limits.queued, 1000 * seconds / place)
    end
  end)
  if not refusal and own_pool.waiting > args.max_size then
    refuse('max_size', args.max_size, 1000 * seconds / place)
  end
  if not refusal and seconds > (args.max_wait or math.huge) then
    refuse('max_wait', seconds, 1000 * (seconds - args.max_wait))
  end
  if refusal then
    leave_line(ticket)
    delete_ticket(ticket)
    rank_user(user)
    dispatch()
    return finish({refused = refusal, left = allowance(ticket)})
  end
end

reserve(ticket)
if new_network and networks_used < MAX_NETWORKS then
  redis.call('SADD', networks, args.network)
  redis.call('EXPIRE', networks, NETWORK_SECONDS)
end
return finish({
  output = ticket.output, lane = ticket.lane, forecast = expected, left = allowance(ticket),
  token_rate = own_pool.token_rate or UNMEASURED_TOKEN_RATE,
})
