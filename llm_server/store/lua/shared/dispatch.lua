-- Gives free slots to waiting tickets, in O(log users) for each grant.

local AFFINITY_MILLISECONDS = '1800000'

local function serves(ticket, engine_id)
  if not ticket.only then return true end
  for _, id in ipairs(ticket.only) do
    if id == engine_id then return true end
  end
end

local function has_open_engine(ticket)
  for id, engine in pairs(pool(ticket.pool).engines) do
    if engine.state == 'open' and serves(ticket, id) then return true end
  end
end

local function fits(ticket, engine, from_reserve)
  local free = engine.slots - engine.used
  if from_reserve then return ticket.slots <= math.min(free, engine.reserved) end
  if ticket.lane == 'idle' and engine.idle_used + ticket.slots > engine.slots / 2 then return false end
  -- An empty engine takes any ticket, or one made before `slots` was lowered would block the line.
  return ticket.slots <= free - engine.reserved or engine.used == 0
end

-- The engine that last served this conversation if it has room, else the least loaded.
local function choose_engine(ticket, from_reserve)
  local wanted_state = has_open_engine(ticket) and 'open' or 'drain'
  local affinity_key = ticket.affinity and prefix .. 'affinity:' .. ticket.affinity
  local last = affinity_key and redis.call('GET', affinity_key)
  local best, best_load
  for id, engine in pairs(pool(ticket.pool).engines) do
    if engine.state == wanted_state and serves(ticket, id) and fits(ticket, engine, from_reserve) then
      local load = id == last and -1 or engine.used / engine.slots
      if id == ticket.failed_on then load = 2 end
      if not best or load < best_load then best, best_load = id, load end
    end
  end
  if best and affinity_key then redis.call('SET', affinity_key, best, 'PX', AFFINITY_MILLISECONDS) end
  return best
end

local function try_grant(user_id, lane_name, from_reserve, lowest_counter)
  local user = scope(user_id)
  local ticket = next_ticket(user.lanes[lane_name], user)
  local engine_id = choose_engine(ticket, from_reserve)
  if not engine_id then return false end
  local own_pool = pool(ticket.pool)
  own_pool.virtual_time[ticket.lane] = math.max(own_pool.virtual_time[ticket.lane], lowest_counter)
  own_pool.granted_at = now
  leave_line(ticket)
  take_slots(ticket, engine_id)
  rank_user(user)
  if ticket.process == caller then
    grants[ticket.id] = grant_text(ticket)
  else
    local message = 'grant ' .. ticket.id .. ' ' .. grant_text(ticket)
    redis.call('PUBLISH', prefix .. 'inbox:' .. ticket.process, message)
  end
  return true
end

local function lowest(set, lane_name)
  local first = redis.call('ZRANGE', prefix .. set .. ':' .. lane_name, '0', '0', 'WITHSCORES')
  return first[1], tonumber(first[2])
end

local function has_free_slot(own_pool)
  for _, engine in pairs(own_pool.engines) do
    if engine.used < engine.slots then return true end
  end
end

local function grant_one(own_pool)
  if own_pool.waiting == 0 or not has_free_slot(own_pool) then return false end
  local main = 'main:' .. own_pool.name
  local user_id, counter = lowest('ready', main)
  if not user_id then
    local idle = 'idle:' .. own_pool.name
    user_id, counter = lowest('ready', idle)
    return user_id and try_grant(user_id, idle, false, counter)
  end
  if try_grant(user_id, main, false, counter) then return true end
  -- Freed slots are now held for that ticket. Only a user with nothing running may pass it.
  if scope(user_id).running == 0 and try_grant(user_id, main, true, counter) then return true end
  local fresh = redis.call('ZRANGEBYSCORE', prefix .. 'fresh:' .. main,
    '-inf', own_pool.virtual_time.main, 'LIMIT', '0', '8')
  for _, fresh_id in ipairs(fresh) do
    if try_grant(fresh_id, main, true, counter) then return true end
  end
end

-- Runs over every pool that the script has touched; a grant in one can touch another.
local function dispatch()
  repeat
    local touched, granted = {}, false
    for _, own_pool in pairs(pools) do touched[#touched + 1] = own_pool end
    for _, own_pool in ipairs(touched) do
      while grant_one(own_pool) do granted = true end
    end
  until not granted
end
