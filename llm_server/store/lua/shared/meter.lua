-- Rate limits. The minute is a sliding log with one entry for each second in use; an entry leaves
-- 60 s after its last request. Tokens are booked at admission, and corrected when they are known.

local call = require('call')
local cost = require('cost')
local N = require('numbers')
local periods = require('periods')
local records = require('records')
local now, today, DAY = call.now, call.today, call.DAY
local meter = {}

local MINUTE = 60000
-- A log entry holds a time, a count of requests and a count of tokens. The log is one packed
-- string, because Lua tables took a quarter of a script's time.
local ENTRY, ENTRY_BYTES, REQUESTS, TOKENS = '<dI4d', 20, 2, 3

meter.REQUESTS, meter.TOKENS = REQUESTS, TOKENS

local metered, aged = {}, {}

local function rules_of(ticket, given, scope)
  if given.kind == 'member' then
    return { kind = given.kind, limits = given.limits, user = given.id, row = '' }
  end
  if (given.booked_as or '') == '' then return given end
  local rules = {
    kind = given.kind,
    limits = given.limits,
    user = ticket.user,
    row = '',
    model = given.booked_as,
  }
  if not scope.caught_up then
    meter.age(scope)
    periods.catch_up(scope, rules)
    scope.caught_up = true
  end
  return rules
end

-- Returns two parallel lists: the scopes whose limits apply to a ticket, and the rules of each. A
-- rule has `limits` and a `kind`: user (always the first), key, or one of Scope in store/queue.py.
-- If the scope has recorded usage, `user` names the usage hash and `row` is the start of its rows
-- there.
function meter.scopes_of(ticket)
  if not metered[ticket] then
    local scopes = { records.scope(ticket.user) }
    local rules = { { kind = 'user', limits = ticket.limits, user = ticket.user, row = '' } }
    if ticket.key_limits then
      scopes[2] = records.scope('key:' .. ticket.key)
      rules[2] =
        { kind = 'key', limits = ticket.key_limits, user = ticket.user, row = ticket.key .. ' ' }
      if not ticket.version or scopes[2].caught_up ~= ticket.version then
        meter.age(scopes[2])
        periods.catch_up(scopes[2], rules[2])
        scopes[2].caught_up = ticket.version
      end
    end
    for _, one in ipairs(ticket.scopes or {}) do
      scopes[#scopes + 1] = records.scope(one.id)
      rules[#rules + 1] = rules_of(ticket, one, scopes[#scopes])
    end
    metered[ticket] = { scopes, rules }
  end
  return metered[ticket][1], metered[ticket][2]
end

-- A tier has limits for each lane. All others count both lanes together.
function meter.holds_in_both_lanes(kind)
  return kind ~= 'user' and kind ~= 'person' and kind ~= 'member'
end

-- A scope's `running` or `waiting`, as its limit counts them.
function meter.count_in(scope, rules, what, lane)
  local both = meter.holds_in_both_lanes(rules.kind)
  local of_batches = (both or lane == 'idle') and scope['batch_' .. what] or 0
  return (both and scope[what] or records.in_lane(scope, what, lane)) - of_batches
end

-- Changes `running` or `waiting` in each of the ticket's scopes.
function meter.add_to_counts(ticket, what, change)
  local scopes, rules = meter.scopes_of(ticket)
  for i, scope in ipairs(scopes) do
    -- Member scopes are not counted. If a front end's ticket held up the member's own tickets,
    -- nothing would restart those when it ended.
    if rules[i].kind ~= 'member' then
      if ticket.in_batch then scope['batch_' .. what] = (scope['batch_' .. what] or 0) + change end
      records.add_in_lane(scope, what, ticket.lane, change)
    end
  end
end

-- Brings the scope's minute and day up to the present, which stands still during a script.
function meter.age(scope)
  if aged[scope] then return end
  aged[scope] = true
  local at = 1
  while at < #scope.log do
    local moment, requests, tokens = struct.unpack(ENTRY, scope.log, at)
    if moment + MINUTE > now then break end
    scope.requests = scope.requests - requests
    scope.tokens = scope.tokens - tokens
    at = at + ENTRY_BYTES
  end
  if at > 1 then scope.log = scope.log:sub(at) end
  if scope.day ~= today then
    -- Requests that run over midnight bring their reservations along, and count on the new day.
    scope.day, scope.spent, scope.idle_spent, scope.audio = today, scope.held, scope.idle_held, nil
    scope.day_requests = nil
  end
end

-- Milliseconds until `amount` of the column (REQUESTS or TOKENS) has left the minute.
function meter.wait_for(scope, column, amount)
  local wait = 0
  for at = 1, #scope.log, ENTRY_BYTES do
    if amount <= 0 then break end
    local entry = { struct.unpack(ENTRY, scope.log, at) }
    if entry[column] > 0 then
      amount, wait = amount - entry[column], entry[1] + MINUTE - now
    end
  end
  return wait
end

local function entry_at(scope, moment)
  local second = moment - moment % 1000
  for at = #scope.log + 1 - ENTRY_BYTES, 1, -ENTRY_BYTES do
    local last = struct.unpack(ENTRY, scope.log, at)
    if last < second + 1000 then return last >= second and at end
  end
end

-- `moment`, if given, becomes the entry's time.
local function add_to_entry(scope, at, requests, tokens, moment)
  local log, last, had_requests, had_tokens = scope.log, now, 0, 0
  if at < #log then
    last, had_requests, had_tokens = struct.unpack(ENTRY, log, at)
  end
  requests, tokens = math.max(requests, -had_requests), math.max(tokens, -had_tokens)
  local entry = struct.pack(ENTRY, moment or last, had_requests + requests, had_tokens + tokens)
  scope.log = log:sub(1, at - 1) .. entry .. log:sub(at + ENTRY_BYTES)
  scope.requests, scope.tokens = scope.requests + requests, scope.tokens + tokens
end

local function book_now(scope, requests, tokens)
  add_to_entry(scope, entry_at(scope, now) or #scope.log + 1, requests, tokens, now)
end

-- Of what a ticket costs in the main lane, in the idle lane and in money, what counts in this
-- scope.
local function counted(rules, main, idle, money)
  if rules.kind == 'budget' then return money or 0 end
  return meter.holds_in_both_lanes(rules.kind) and main + idle or main
end

-- The minute reserves only a usual reply. Agents allow replies far longer than those that they get,
-- and a few at a time would hold all of it.
local function minute_part(ticket, reserved)
  return math.min(reserved, cost.of(ticket, cost.rates(ticket), N.UNKNOWN_REPLY))
end

-- Requests that only count tokens are left out.
function meter.counts_for_the_day(ticket)
  return ticket.width > 0
end

local function count_for_the_day(ticket, scope, change)
  if meter.counts_for_the_day(ticket) then
    scope.day_requests = math.max((scope.day_requests or 0) + change, 0)
  end
end

function meter.reserve(ticket)
  local tokens = cost.of(ticket, cost.rates(ticket), ticket.output)
  local idle = ticket.lane == 'idle' and tokens or 0
  ticket.admitted, ticket.reserved, ticket.idle_reserved = now, tokens - idle, idle
  ticket.money_reserved = ticket.price_rates and cost.of(ticket, ticket.price_rates, ticket.output)
  local scopes, rules = meter.scopes_of(ticket)
  for i, scope in ipairs(scopes) do
    local amount = counted(rules[i], ticket.reserved, idle, ticket.money_reserved)
    meter.age(scope)
    book_now(scope, ticket.in_batch and 0 or 1, minute_part(ticket, amount))
    count_for_the_day(ticket, scope, 1)
    if ticket.audio_seconds then scope.audio = (scope.audio or 0) + ticket.audio_seconds end
    scope.spent, scope.held = scope.spent + amount, scope.held + amount
    scope.idle_spent, scope.idle_held = scope.idle_spent + idle, scope.idle_held + idle
  end
end

meter.FREE = { charged = 0, idle_tokens = 0 }

-- Replaces the reservation by the `bill`, which is a Settlement. What goes beyond it is debt,
-- booked now.
function meter.settle(ticket, bill, counts_as_request)
  local idle_reserved = ticket.idle_reserved or 0
  local scopes, rules = meter.scopes_of(ticket)
  for i, scope in ipairs(scopes) do
    local reserved = counted(rules[i], ticket.reserved, idle_reserved, ticket.money_reserved)
    local excess = counted(rules[i], bill.charged, bill.idle_tokens, bill.money) - reserved
    local minute_excess = reserved + excess - minute_part(ticket, reserved)
    meter.age(scope)
    periods.book_spending(scope, rules[i], reserved + excess)
    local at = (minute_excess < 0 or not counts_as_request) and entry_at(scope, ticket.admitted)
    local requests = (counts_as_request or ticket.in_batch) and 0 or -1
    if at then add_to_entry(scope, at, requests, math.min(minute_excess, 0)) end
    if not counts_as_request and ticket.admitted >= today * DAY then
      count_for_the_day(ticket, scope, -1)
    end
    if ticket.audio_seconds then
      scope.audio =
        math.max(0, (scope.audio or 0) + (bill.audio_seconds or 0) - ticket.audio_seconds)
    end
    if minute_excess > 0 then book_now(scope, 0, minute_excess) end
    scope.spent, scope.held = math.max(0, scope.spent + excess), math.max(0, scope.held - reserved)
    scope.idle_spent = math.max(0, scope.idle_spent + bill.idle_tokens - idle_reserved)
    scope.idle_held = math.max(0, scope.idle_held - idle_reserved)
  end
end

-- Returns, for each kind of limit, {limit, remaining, milliseconds until it resets}, from the scope
-- that has the least left.
function meter.allowance(ticket)
  local left = {}
  local function offer(name, limit, used, reset)
    local remaining = math.max(0, limit - used)
    if not left[name] or remaining < left[name][2] then left[name] = { limit, remaining, reset } end
  end
  local scopes, rules = meter.scopes_of(ticket)
  for i, scope in ipairs(scopes) do
    local limits = rules[i].limits
    meter.age(scope)
    local last = #scope.log + 1 - ENTRY_BYTES
    local reset = last > 0 and struct.unpack(ENTRY, scope.log, last) + MINUTE - now or 0
    if limits.requests_per_minute then
      offer('requests', limits.requests_per_minute, scope.requests, reset)
    end
    if limits.tokens_per_minute then
      offer('tokens', limits.tokens_per_minute, scope.tokens, reset)
    end
    if limits.tokens_per_day then
      offer('day', limits.tokens_per_day, scope.spent, DAY - now % DAY)
    end
    for period, name in pairs(periods.LIMITS) do
      if limits[name] then
        offer(
          period,
          limits[name],
          periods.spent_in(period, scope, rules[i]),
          periods.until_next(period)
        )
      end
    end
    if limits.requests_per_day then
      offer('requests_day', limits.requests_per_day, scope.day_requests or 0, DAY - now % DAY)
    end
    if limits.money_per_month then -- without reservations, which come and go
      local spent = periods.spent_in('month', scope, rules[i]) - scope.held
      offer('money', limits.money_per_month, spent, periods.until_next('month'))
    end
    if limits.audio_seconds_per_day then
      offer('audio_day', limits.audio_seconds_per_day, scope.audio or 0, DAY - now % DAY)
    end
    if limits.idle_tokens_per_day then
      offer('idle_day', limits.idle_tokens_per_day, scope.idle_spent, DAY - now % DAY)
    end
  end
  return left
end

return meter
