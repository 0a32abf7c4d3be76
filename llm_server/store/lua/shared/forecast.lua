-- Expected waits. A busy pool grants (unreserved slots / mean time that a slot is held) a second.

local UNMEASURED_HOLD_SECONDS = 5

local function seconds_per_grant(own_pool)
  local slots = 0
  for _, engine in pairs(own_pool.engines) do
    if engine.state ~= 'closed' then slots = slots + engine.slots - engine.reserved end
  end
  local hold = own_pool.hold_seconds or UNMEASURED_HOLD_SECONDS
  -- A pool that has granted nothing for longer than that is slower than its history says.
  return math.max(hold, (now - own_pool.granted_at) / 1000) / math.max(slots, 1), hold
end

-- A waiting ticket's place in its own line, and the seconds it should expect to wait.
local function forecast(ticket)
  local lane, user = lane_of(ticket)
  local own_pool, ready = pool(ticket.pool), prefix .. 'ready:' .. lane.name
  local place = redis.call('ZRANK', line_key(lane, user), ticket.id) + 1
  local users = math.max(1, redis.call('ZCARD', ready))
  local first_turn = (redis.call('ZRANK', ready, user.id) or 0) + 1
  local turns = first_turn + (place - 1) * users
  if ticket.lane == 'idle' then turns = own_pool.waiting end
  local per_grant, hold = seconds_per_grant(own_pool)
  local at_own_cap = user.concurrent and place * hold / user.concurrent or 0
  -- Newcomers pass a heavy user, and only the pace of that user's own line shows how often.
  local at_own_pace = place * (lane.pace or 0)
  return place, math.max(math.max(turns * per_grant, at_own_cap) * ticket.slots, at_own_pace)
end
