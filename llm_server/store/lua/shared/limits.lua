-- Checks a new ticket against every limit on requests, tokens and networks. It may lower the
-- ticket's output, or move it to the idle lane. It writes nothing, so a flood of refusals does not
-- grow Redis's file.

local call = require('call')
local cost = require('cost')
local maths = require('maths')
local meter = require('meter')
local N = require('numbers')
local periods = require('periods')
local records = require('records')
local limits = {}

local USEFUL_OUTPUT = 16 -- an output limit is not lowered below this
local HELD_CAUSES = {
  tokens_per_minute = 'minute_tokens_held',
  tokens_per_day = 'tokens_held',
  idle_tokens_per_day = 'idle_tokens_held',
  tokens_per_week = 'week_tokens_held',
  tokens_per_month = 'month_tokens_held',
  money_per_month = 'money_held',
}

-- Its output limit as it came; and the kind of the scope that is being checked.
local ticket, asked, refusal, checked

local function refuse(cause, limit, wait, needed, left)
  -- The longest wait is the true one; a refusal without a wait is final.
  if not refusal or (wait or math.huge) > (refusal.wait or math.huge) then
    refusal =
      { cause = cause, limit = limit, wait = wait, needed = needed, left = left, scope = checked }
  end
end

local function each_scope(check, ...)
  local scopes, rules = meter.scopes_of(ticket)
  for i, scope in ipairs(scopes) do
    meter.age(scope)
    checked = rules[i].kind
    check(scope, rules[i], ...)
  end
  checked = nil
end

local function cost_with(output)
  return cost.of(ticket, cost.rates(ticket, checked), output)
end

local function output_within(amount)
  return cost.output_within(ticket, cost.rates(ticket, checked), amount)
end

-- Refuses, or returns the output that fits what is left of the limit `name`. `held` is the part of
-- `used` that live tickets have reserved, and `wait_until_free` says when an amount will be free.
local function room_in(name, limit, used, held, wait_until_free)
  if not limit then return end
  if cost_with(math.min(asked, 1)) > limit then return refuse('never_' .. name, limit) end
  local needed = cost_with(math.min(asked, USEFUL_OUTPUT, output_within(limit)))
  local missing = used + needed - limit
  if missing <= 0 then
    return output_within(limit - used)
  elseif missing <= held then
    -- Most of a reservation comes back as soon as its request ends.
    local soon = 1000 * maths.clamp(records.line_of(ticket).run_seconds or 1, 1, N.RUN_SECONDS)
    refuse(HELD_CAUSES[name], limit, math.min(soon, wait_until_free(missing)))
  else
    refuse(name, limit, wait_until_free(missing - held), needed, math.max(0, limit - used + held))
  end
end

-- Lowers the output limit to what is left of a quota, or refuses.
local function fit(...)
  ticket.output = math.min(ticket.output, room_in(...) or ticket.output)
end

local function until_midnight()
  return call.DAY - call.now % call.DAY
end

local function check_tokens(scope, rules)
  local own = rules.limits
  if ticket.lane == 'idle' then
    if own.idle_tokens_per_day == 0 then return refuse('idle_lane_off') end
    fit(
      'idle_tokens_per_day',
      own.idle_tokens_per_day,
      scope.idle_spent,
      scope.idle_held,
      until_midnight
    )
    if not meter.holds_in_both_lanes(rules.kind) then return end
  end
  fit('tokens_per_day', own.tokens_per_day, scope.spent, scope.held, until_midnight)
  for period, name in pairs(periods.LIMITS) do
    if own[name] then
      fit(name, own[name], periods.spent_in(period, scope, rules), scope.held, function()
        return periods.until_next(period)
      end)
    end
  end
  if own.money_per_month then
    local spent = periods.spent_in('month', scope, rules)
    fit('money_per_month', own.money_per_month, spent, scope.held, function()
      return periods.until_next('month')
    end)
  end
  -- A minute's limit never cuts a reply short. What the reply takes beyond it delays the next
  -- request.
  room_in(
    'tokens_per_minute',
    own.tokens_per_minute,
    scope.tokens,
    math.min(scope.held, scope.tokens),
    function(amount)
      return meter.wait_for(scope, meter.TOKENS, amount)
    end
  )
end

local function check_requests(scope, rules, networks_used)
  local limit, most_networks = rules.limits.requests_per_minute, rules.limits.networks_per_day
  local excess = limit and not ticket.in_batch and scope.requests + 1 - limit or 0
  if excess > 0 then
    refuse('requests_per_minute', limit, meter.wait_for(scope, meter.REQUESTS, excess))
  end
  local a_day = meter.counts_for_the_day(ticket) and rules.limits.requests_per_day
  if a_day and (scope.day_requests or 0) >= a_day then
    refuse('requests_per_day', a_day, until_midnight())
  end
  if networks_used and checked ~= 'person' and networks_used >= (most_networks or math.huge) then
    refuse('networks_per_day', most_networks, until_midnight())
  end
end

local function check_audio(scope, rules)
  local limit, used = rules.limits.audio_seconds_per_day, scope.audio or 0
  if not limit or used + ticket.audio_seconds <= limit then return end
  local wait = ticket.audio_seconds <= limit and until_midnight() or nil
  refuse('audio_seconds_per_day', limit, wait, ticket.audio_seconds, math.max(0, limit - used))
end

local function has_idle_lane()
  for _, engine in pairs(records.pool(ticket.pool).engines) do
    if engine.paced or ticket.stoppable or engine.slots / 2 >= ticket.width then return true end
  end
end

-- The refusal, if any. `networks_used` is the key's count for today, if this network is a new one.
function limits.check(args, networks_used)
  ticket, asked, refusal = args.ticket, args.ticket.output, nil
  if ticket.lane == 'idle' and not has_idle_lane() then refuse('no_idle_lane') end
  if ticket.sequences > 0 then each_scope(check_tokens) end
  local quota_is_spent = refusal and ticket.lane == 'main' and not refusal.cause:find('minute')
  if quota_is_spent and args.over_quota == 'idle' and has_idle_lane() then
    local in_main_lane = refusal
    refusal, ticket.lane, ticket.output = nil, 'idle', asked
    each_scope(check_tokens)
    if refusal and refusal.cause == 'idle_lane_off' then refusal = in_main_lane end
  end
  if not refusal and args.strict and ticket.output < asked then refuse('strict', ticket.output) end
  each_scope(check_requests, networks_used)
  if ticket.audio_seconds then each_scope(check_audio) end
  return refusal
end

return limits
