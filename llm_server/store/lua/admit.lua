-- Checks every limit, reserves tokens, puts a ticket in its line, and grants it if it can start.
-- In:  ticket, and max_size, max_wait, network, strict, over_quota
-- Out: stale | refused {cause, limit, wait, needed, left, scope} | output, lane, chat, token_rate,
--      forecast; and `left`
-- A refusal spends nothing. Sent twice, it admits once.

local call, conversations, dispatch, habits = require('call'), require('conversations'), require('dispatch'), require('habits')
local lines, maths, meter, N, periods = require('lines'), require('maths'), require('meter'), require('numbers'), require('periods')
local receipts, records, tickets = require('receipts'), require('records'), require('tickets')
local prefix, args, now, DAY = call.prefix, call.args, call.now, call.DAY

local USEFUL_OUTPUT = 16 -- an output limit is not lowered below this
local NETWORK_SECONDS = 8 * 86400
local MAX_NETWORKS = 1000
local HELD_CAUSES = {
  tokens_per_minute = 'minute_tokens_held', tokens_per_day = 'tokens_held', idle_tokens_per_day = 'idle_tokens_held',
  tokens_per_week = 'week_tokens_held', tokens_per_month = 'month_tokens_held',
}

local ticket = args.ticket
if receipts.is_stale(ticket) then return records.finish({stale = true}) end
local earlier = records.find_ticket(ticket.id) or redis.call('SISMEMBER', call.done_key, ticket.id) == 1 and ticket
if earlier then
  return records.finish({output = earlier.output, lane = earlier.lane, left = meter.allowance(earlier)})
end

local pool, asked, refusal = records.pool(ticket.pool), ticket.output, nil
local checked -- the kind of the scope that is being checked

local function refuse(cause, limit, wait, needed, left)
  -- The longest wait is the true one; a refusal without a wait is final.
  if not refusal or (wait or math.huge) > (refusal.wait or math.huge) then
    refusal = {cause = cause, limit = limit, wait = wait, needed = needed, left = left, scope = checked}
  end
end

-- Writes nothing, so that a flood of refusals does not grow Redis's file.
local function refused()
  return cjson.encode({refused = refusal, left = meter.allowance(ticket)})
end

local function each_scope(check)
  local scopes, rules = meter.scopes_of(ticket)
  for i, scope in ipairs(scopes) do
    meter.age(scope)
    checked = rules[i].kind
    check(scope, rules[i].limits, rules[i])
  end
  checked = nil
end

local function cost(output) return ticket.prompt + output * ticket.sequences end

-- Lowers the output limit to what is left of the limit `name`, or refuses. `held` is the part of
-- `used` that live tickets have reserved, and `wait_until_free` says when an amount will be free.
local function fit(name, limit, used, held, wait_until_free)
  if not limit then return end
  local function output_within(tokens)
    return math.floor((tokens - ticket.prompt) / math.max(ticket.sequences, 1))
  end
  if cost(math.min(asked, 1)) > limit then return refuse('never_' .. name, limit) end
  local needed = cost(math.min(asked, USEFUL_OUTPUT, output_within(limit)))
  local missing = used + needed - limit
  if missing <= 0 then
    ticket.output = math.min(ticket.output, output_within(limit - used))
  elseif missing <= held then
    -- Most of a reservation comes back as soon as its request ends.
    local soon = 1000 * maths.clamp(pool.run_seconds or 1, 1, N.RUN_SECONDS)
    refuse(HELD_CAUSES[name], limit, math.min(soon, wait_until_free(missing)))
  else
    refuse(name, limit, wait_until_free(missing - held), needed, math.max(0, limit - used + held))
  end
end

local function until_midnight() return DAY - now % DAY end

local function check_tokens(scope, limits, rules)
  if ticket.lane == 'idle' then
    if limits.idle_tokens_per_day == 0 then return refuse('idle_lane_off') end
    fit('idle_tokens_per_day', limits.idle_tokens_per_day, scope.idle_spent, scope.idle_held, until_midnight)
    if not meter.holds_in_both_lanes(rules.kind) then return end
  end
  fit('tokens_per_day', limits.tokens_per_day, scope.spent, scope.held, until_midnight)
  for _, period in ipairs(periods.NAMES) do
    local name = 'tokens_per_' .. period
    if limits[name] then
      fit(name, limits[name], periods.spent_in(period, scope, rules), scope.held, function() return periods.until_next(period) end)
    end
  end
  fit('tokens_per_minute', limits.tokens_per_minute, scope.tokens, math.min(scope.held, scope.tokens),
    function(amount) return meter.wait_for(scope, meter.TOKENS, amount) end)
end

local function has_idle_lane()
  for _, engine in pairs(pool.engines) do
    if engine.paced or ticket.stoppable or engine.slots / 2 >= ticket.width then return true end
  end
end

-- Else it would have the engine emptied for it, and then be refused there.
local function check_cache_size()
  local largest = 0
  for id, engine in pairs(pool.engines) do
    if records.serves(ticket, id) then largest = math.max(largest, engine.kv_tokens or math.huge) end
  end
  -- The size is not the user's corrected one, since a refused prompt could never correct it back.
  local tokens = (ticket.size or 0) * (ticket.exact_size and 1 or N.SURE_SHARE) + (ticket.least_output or 0)
  if tokens > largest then refuse('never_fits', largest, nil, ticket.size + (ticket.least_output or 0)) end
end

if not dispatch.has_open_engine(ticket) then
  refuse('no_engine')
  return refused()
end
if ticket.width > 0 then check_cache_size() end
if ticket.lane == 'idle' and not has_idle_lane() then refuse('no_idle_lane') end
if ticket.sequences > 0 then each_scope(check_tokens) end
local quota_is_spent = refusal and ticket.lane == 'main' and not (refusal.cause:find('minute') or refusal.cause == 'never_fits')
if quota_is_spent and args.over_quota == 'idle' and has_idle_lane() then
  local in_main_lane = refusal
  refusal, ticket.lane, ticket.output = nil, 'idle', asked
  each_scope(check_tokens)
  if refusal and refusal.cause == 'idle_lane_off' then refusal = in_main_lane end
end
if not refusal and args.strict and ticket.output < asked then refuse('strict', ticket.output) end

local networks = prefix .. 'networks:' .. call.today .. ':' .. ticket.key
local new_network = args.network and redis.call('SISMEMBER', networks, args.network) == 0
local networks_used = new_network and redis.call('SCARD', networks)
each_scope(function(scope, limits)
  local limit = limits.requests_per_minute
  local excess = limit and scope.requests + 1 - limit or 0
  if excess > 0 then refuse('requests_per_minute', limit, meter.wait_for(scope, meter.REQUESTS, excess)) end
  if new_network and checked ~= 'person' and networks_used >= (limits.networks_per_day or math.huge) then
    refuse('networks_per_day', limits.networks_per_day, until_midnight())
  end
end)
if refusal then return refused() end

conversations.find_history(ticket)
habits.classify(ticket)
tickets.arrive(ticket)
if not dispatch.grant_at_once(ticket) then
  lines.join(ticket)
  dispatch.run()
end

local expected
if not ticket.engine then
  local place, seconds = require('forecast').of(ticket)
  expected = seconds
  ticket.waited_for = lines.parts_by_limits(ticket) < 1 and 'own_limit' or ticket.waited_for or pool.shortage or 'turn'
  each_scope(function(holder, limits, rules)
    -- One person's backlog must not use up a front end's whole line.
    if ticket.person and rules.kind ~= 'person' and records.scope(ticket.person).waiting == 1 then return end
    if meter.count_in(holder, rules, 'waiting', ticket.lane) > (limits.queued or math.huge) then
      refuse('queued', limits.queued, 1000 * seconds / place)
    end
  end)
  if not refusal and records.in_lane(pool, 'waiting', ticket.lane) > args.max_size then
    refuse('max_size', args.max_size, 1000 * seconds / place)
  end
  if not refusal and seconds > (args.max_wait or math.huge) then
    refuse('max_wait', seconds, 1000 * (seconds - args.max_wait))
  end
  if refusal then
    lines.leave(ticket)
    tickets.depart(ticket, 0)
    dispatch.run()
    return records.finish({refused = refusal, left = meter.allowance(ticket)})
  end
else
  ticket.waited_for = nil -- it may have been passed over, and then granted, in this same script
end

meter.reserve(ticket)
if new_network and networks_used < MAX_NETWORKS then
  redis.call('SADD', networks, args.network)
  redis.call('EXPIRE', networks, NETWORK_SECONDS)
end
return records.finish({
  output = ticket.output, lane = ticket.lane, chat = ticket.chat, forecast = expected,
  left = meter.allowance(ticket), token_rate = pool.token_rate or N.TOKEN_RATE,
})
