-- Limits for a week (from Monday) and a calendar month, in UTC. A scope knows only its present day.
-- The days before come from the books, once a day, so a new limit or a restored backup counts them.

local call = require('call')
local prefix, now, today, DAY = call.prefix, call.now, call.today, call.DAY
local periods = {}

periods.LIMITS = { week = 'tokens_per_week', month = 'tokens_per_month' }

local ALWAYS_BOOKED = { group = true, member = true, budget = true }

local function month_start(day)
  -- Counted in years that start in March, so that a leap day is a year's last.
  local in_era = (day + 719468) % 146097
  local years = math.floor(
    (in_era - math.floor(in_era / 1460) + math.floor(in_era / 36524) - math.floor(in_era / 146096))
      / 365
  )
  local in_year = in_era - 365 * years - math.floor(years / 4) + math.floor(years / 100)
  local month = math.floor((5 * in_year + 2) / 153)
  return day - in_year + math.floor((153 * month + 2) / 5)
end

local function first_day(period)
  return period == 'week' and today - (today + 3) % 7 or month_start(today)
end

function periods.until_next(period)
  return (period == 'week' and first_day(period) + 7 or month_start(first_day(period) + 31)) * DAY
    - now
end

-- Adds tokens to the scope's entry for today in the `spending` hash, from which weekly and monthly
-- totals are computed. Users are left out, because their usage hashes have the same numbers.
-- Groups, members and budgets are always recorded, and other scopes only if they have a weekly or
-- monthly limit.
function periods.book_spending(scope, rules, tokens)
  local needed = ALWAYS_BOOKED[rules.kind]
    or rules.limits.tokens_per_week
    or rules.limits.tokens_per_month
  if tokens > 0 and needed and rules.kind ~= 'user' then
    redis.call('HINCRBY', prefix .. 'spending', today .. ' ' .. scope.id, tokens)
  end
end

-- The sum of one measure over the rows of a day's usage that belong to a scope.
local function in_usage(measure, day, rules)
  if not rules.user then return 0 end
  require('books').save() -- earlier requests of this call count too
  local sum, flat = 0, redis.call('HGETALL', prefix .. 'usage:' .. day .. ':' .. rules.user)
  for i = 1, #flat, 2 do
    local is_its_model = not rules.model or flat[i]:match('^%S+ %S* (.*)') == rules.model
    if is_its_model and flat[i]:find(measure .. ' ' .. rules.row, 1, true) == 1 then
      sum = sum + flat[i + 1]
    end
  end
  return sum
end

-- Returns the tokens that are recorded for a scope on one day. For a key it takes the larger of two
-- sources: the usage hash, which covers the time before the key had a weekly or monthly limit, and
-- `spending`, which includes the idle lane.
local function booked(day, scope, rules)
  local sum = in_usage('charged_tokens', day, rules)
  local spending = tonumber(redis.call('HGET', prefix .. 'spending', day .. ' ' .. scope.id)) or 0
  -- A member's `spending` is what they used through a front end. That appears in the front end's
  -- usage hash and not in their own, so the two are added.
  return rules.user == scope.id and sum + spending or math.max(sum, spending)
end

-- A key, or a member's use of one model, is metered only while it has limits. So a new limit must
-- learn what was spent today before it.
function periods.catch_up(scope, rules)
  scope.spent = math.max(scope.spent, booked(today, scope, rules) + scope.held)
  scope.day_requests = math.max(scope.day_requests or 0, in_usage('requests', today, rules))
end

-- Returns the tokens that the scope has spent in this week or month, including what live tickets
-- have reserved. Call meter.age on the scope first.
function periods.spent_in(period, scope, rules)
  if not scope.earlier or scope.earlier.day ~= today then scope.earlier = { day = today } end
  if not scope.earlier[period] then
    -- As after a restore.
    local sum = math.max(0, booked(today, scope, rules) - (scope.spent - scope.held))
    for day = first_day(period), today - 1 do
      sum = sum + booked(day, scope, rules)
    end
    scope.earlier[period] = sum
  end
  return scope.earlier[period] + scope.spent
end

return periods
