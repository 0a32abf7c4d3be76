-- Lines and counters (the Virtual Token Counter; see docs/fairness.md).
--   line:LANE:POOL:USER  the user's waiting tickets, oldest first
--   ready:LANE:POOL      users with a ticket that may start, by counter
--   fresh:main:POOL      those of them with nothing running, by counter less their slack

local RESERVED_SLACK = 4096
local KEY_CAP_LOOKAHEAD = 100
local UNMEASURED_TOKEN_RATE = 20
local PACE_MEMORY = 30000

local function lane_of(ticket)
  local user, name = scope(ticket.user), ticket.lane .. ':' .. ticket.pool
  user.lanes[name] = user.lanes[name] or {
    name = name, kind = ticket.lane, pool = ticket.pool, counter = 0, waiting = 0, mean_output = 256,
  }
  return user.lanes[name], user
end

local function line_key(lane, user)
  return prefix .. 'line:' .. lane.name .. ':' .. user.id
end

local function has_room(holder, cap, slots)
  return not cap or holder.running == 0 or holder.running + slots <= cap
end

local function key_has_room(ticket)
  return not ticket.key_limits
    or has_room(scope('key:' .. ticket.key), ticket.key_limits.concurrent, ticket.slots)
end

local function may_start(ticket, user)
  return key_has_room(ticket) and has_room(user, user.concurrent, ticket.slots)
end

-- The user's oldest ticket, passing those whose key is at its own cap.
local function next_ticket(lane, user)
  if lane.waiting == 0 then return end
  local ticket = find_ticket(redis.call('ZRANGE', line_key(lane, user), '0', '0')[1])
  if not key_has_room(ticket) then
    for _, id in ipairs(redis.call('ZRANGE', line_key(lane, user), 1, KEY_CAP_LOOKAHEAD)) do
      ticket = find_ticket(id)
      if key_has_room(ticket) then break end
    end
  end
  if may_start(ticket, user) then return ticket end
end

-- Brings `ready` and `fresh` in line with the user's state. Becoming ready lifts a counter to V.
local function rank_user(user)
  for name, lane in pairs(user.lanes) do
    local ready = next_ticket(lane, user) ~= nil
    local fresh = ready and user.running == 0 and lane.kind == 'main'
    if ready then
      local virtual_time = pool(lane.pool).virtual_time[lane.kind]
      if not lane.ready then lane.counter = math.max(lane.counter, virtual_time) end
      redis.call('ZADD', prefix .. 'ready:' .. name, lane.counter, user.id)
    elseif lane.ready then
      redis.call('ZREM', prefix .. 'ready:' .. name, user.id)
      pool(lane.pool) -- slots that were held for this user may go to another
    end
    if fresh then
      local score = lane.counter - RESERVED_SLACK / user.weight
      redis.call('ZADD', prefix .. 'fresh:' .. name, score, user.id)
    elseif lane.fresh then
      redis.call('ZREM', prefix .. 'fresh:' .. name, user.id)
    end
    lane.ready, lane.fresh = ready, fresh
  end
end

local function count_waiting(ticket, change)
  local lane = lane_of(ticket)
  lane.waiting = lane.waiting + change
  pool(ticket.pool).waiting = pool(ticket.pool).waiting + change
  for _, holder in ipairs(metered_scopes(ticket)) do holder.waiting = holder.waiting + change end
end

local function arrive(ticket)
  local own_pool, lane = pool(ticket.pool), lane_of(ticket)
  if not ticket.sequence then
    own_pool.sequence = own_pool.sequence + 1
    ticket.sequence = own_pool.sequence
  end
  if lane.waiting == 0 then
    if now - (lane.moved_at or 0) > PACE_MEMORY then lane.pace = 0 end
    lane.moved_at = now
  end
end

local function join_line(ticket)
  arrive(ticket)
  redis.call('ZADD', line_key(lane_of(ticket)), ticket.sequence, ticket.id)
  count_waiting(ticket, 1)
  keep_ticket(ticket)
end

-- `pace` is the running mean of the seconds that the line's first ticket waits.
local function note_turn(lane)
  local pace, seconds = lane.pace or 0, (now - (lane.moved_at or now)) / 1000
  lane.pace, lane.moved_at = pace + (seconds - pace) * 0.1, now
end

local function leave_line(ticket)
  redis.call('ZREM', line_key(lane_of(ticket)), ticket.id)
  count_waiting(ticket, -1)
end

local function count_running(ticket, change)
  local engines, slots = pool(ticket.pool).engines, change * ticket.slots
  local engine = engines[ticket.engine] or {used = 0, idle_used = 0, slots = 0, reserved = 0}
  engine.used = engine.used + slots
  if ticket.lane == 'idle' then engine.idle_used = engine.idle_used + slots end
  engines[ticket.engine] = (engine.state or engine.used > 0) and engine or nil
  for _, holder in ipairs(metered_scopes(ticket)) do holder.running = holder.running + slots end
end

-- Sets the service that the ticket has received so far.
local function charge(ticket, service)
  local lane = lane_of(ticket)
  lane.counter = lane.counter + (service - (ticket.service or 0)) / ticket.weight
  ticket.service = service
end

-- The service that the ticket's slots could have given in the time it has held them.
local function slot_time_service(ticket, since)
  local rate = pool(ticket.pool).token_rate or UNMEASURED_TOKEN_RATE
  return 2 * rate * ticket.slots * (now - (since or ticket.granted)) / 1000
end

local function take_slots(ticket, engine_id)
  ticket.engine, ticket.granted, ticket.held_since = engine_id, now, nil
  count_running(ticket, 1)
  local expected = math.min(lane_of(ticket).mean_output, ticket.output) * ticket.sequences
  charge(ticket, ticket.prompt + 2 * expected)
  keep_ticket(ticket)
end

-- Takes the ticket out of its line, or off its slots at the final charge `service`.
local function withdraw(ticket, service)
  if ticket.engine then
    charge(ticket, service)
    count_running(ticket, -1)
    ticket.engine = nil
  else
    leave_line(ticket)
  end
end

-- For a ticket that its process lost: nothing is charged.
local function drop(ticket)
  withdraw(ticket, 0)
  settle_meters(ticket, 0, false)
  delete_ticket(ticket)
  rank_user(scope(ticket.user))
end
