-- Expected waits. A busy pool starts tickets as fast as it gets through their prices, so the wait
-- follows a change of load before any ticket of the new kind has ended.

local call = require('call')
local evicted = require('evicted')
local lines = require('lines')
local N = require('numbers')
local records = require('records')
local forecast, prefix, now = {}, call.prefix, call.now

local function is_serving(engine)
  return engine.state == 'open' or engine.state == 'drain'
end

-- The seconds that the pool takes for tickets of this price, when it is full.
local function seconds_for(pool, price, tickets)
  local slots, has_learnt = 0, false
  for _, engine in pairs(pool.engines) do
    if is_serving(engine) then
      slots, has_learnt = slots + engine.slots - engine.reserved, has_learnt or engine.prices ~= nil
    end
  end
  local engines, by_slots = records.open_engines(pool), tickets / math.max(slots, 1)
  -- Tickets on an engine that was not full say little, so nothing goes faster than a learnt price.
  local stretch =
    math.max((pool.priced or 0) > 0 and pool.held / pool.priced or 1, has_learnt and 1 or 0)
  local least = (pool.priced or has_learnt) and 0 or N.RUN_SECONDS
  -- A pool that has granted nothing for a while is slower than its history says.
  return math.max(
    price * stretch / engines,
    math.max(least, (now - pool.granted_at) / 1000) * by_slots
  )
end

-- The seconds until this many running tickets have ended.
function forecast.until_ended(pool, count)
  return seconds_for(pool, count * pool.running_price / math.max(pool.running, 1), count)
end

-- The seconds that a ticket waits for its turn in fair order, at this place in its line.
function forecast.until_turn(ticket, place)
  local pool, line, user = records.pool(ticket.pool), records.line_of(ticket)
  local ready, price = prefix .. 'ready:' .. line.name, line.waiting_price / line.waiting
  if ticket.lane == 'idle' then return seconds_for(pool, pool.waiting * price, pool.waiting) end
  local rank = redis.call('ZRANK', ready, user.id) or 0
  local users = math.max(redis.call('ZCARD', ready), 1)
  -- While its own earlier tickets are served, so is every other user who waits.
  local before = (place - 1) * users
  return forecast.until_ended(pool, rank + 1) + seconds_for(pool, before * price, before)
end

local function until_reread(ticket, pool)
  local before = redis.call('ZRANK', evicted.key(pool), ticket.id)
  local wait = math.max((pool.reread_at or now) - now, 0) + before * evicted.time_to_repay(ticket)
  return math.min(wait, math.max(evicted.due_at(ticket) - now, 0)) / 1000
end

-- A waiting ticket's place in its own line, and the seconds it should expect to wait.
function forecast.of(ticket)
  local pool, line, user = records.pool(ticket.pool), records.line_of(ticket)
  local place = (redis.call('ZRANK', lines.key(line, user), ticket.id) or line.waiting - 1) + 1
  local loading, is_open = nil, false
  for _, engine in pairs(pool.engines) do
    is_open = is_open or engine.state == 'open'
    if engine.state == 'coming' then
      loading = math.min(loading or math.huge, engine.load_seconds)
    end
  end
  if loading and not is_open then return place, loading end
  if ticket.is_aside then
    return place, until_reread(ticket, pool) + forecast.until_ended(pool, 1)
  end
  local among_light = ticket.light
    and redis.call('ZRANK', prefix .. 'light:' .. pool.name, ticket.id)
  local turn = among_light and forecast.until_ended(pool, among_light + 1)
    or forecast.until_turn(ticket, place)
  local run_seconds = math.max(line.run_seconds or N.RUN_SECONDS, ticket.price)
  local is_at_limit = user.concurrent and lines.parts_by_limits(ticket) < place
  local own_limit = is_at_limit and place * run_seconds * ticket.width / user.concurrent or 0
  -- Only the pace of the user's own line shows how often light tickets pass it.
  return place, math.max(turn, own_limit, among_light and 0 or place * (line.pace or 0))
end

return forecast
