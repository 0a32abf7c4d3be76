-- Gives free slots to waiting tickets, in O(log users) for each grant.

local AFFINITY_MILLISECONDS = '1800000'
local MAX_PASSED_USERS = 64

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
local function choose_engine(ticket, from_reserve, held)
  local wanted_state = has_open_engine(ticket) and 'open' or 'drain'
  local affinity_key = ticket.affinity and prefix .. 'affinity:' .. ticket.affinity
  local last = affinity_key and redis.call('GET', affinity_key)
  local best, best_load
  for id, engine in pairs(pool(ticket.pool).engines) do
    local usable = engine.state == wanted_state and not (held and held[id]) and serves(ticket, id)
    if usable and fits(ticket, engine, from_reserve) then
      local load = id == last and -1 or engine.used / engine.slots
      if id == ticket.failed_on then load = 2 end
      if not best or load < best_load then best, best_load = id, load end
    end
  end
  if best and affinity_key then redis.call('SET', affinity_key, best, 'PX', AFFINITY_MILLISECONDS) end
  return best
end

local function grant(ticket, engine_id, lowest_counter)
  local own_pool = pool(ticket.pool)
  own_pool.virtual_time[ticket.lane] = math.max(own_pool.virtual_time[ticket.lane], lowest_counter)
  own_pool.granted_at = now
  note_turn(lane_of(ticket))
  take_slots(ticket, engine_id)
  if ticket.process == caller then
    grants[ticket.id] = grant_text(ticket)
  else
    local message = 'grant ' .. ticket.id .. ' ' .. grant_text(ticket)
    redis.call('PUBLISH', prefix .. 'inbox:' .. ticket.process, message)
  end
end

-- Where nobody waits, a new ticket gets what the line would give it, without going through it.
local function grant_at_once(ticket)
  local own_pool, lane, user = pool(ticket.pool), lane_of(ticket)
  local alone = own_pool.waiting + user.waiting == 0
  local engine_id = alone and may_start(ticket, user) and choose_engine(ticket, false)
  if not engine_id then return false end
  arrive(ticket)
  lane.counter = math.max(lane.counter, own_pool.virtual_time[ticket.lane])
  grant(ticket, engine_id, lane.counter)
  return true
end

-- Returns whether it granted, and the user's next ticket.
local function try_grant(user_id, lane_name, from_reserve, lowest_counter, held)
  local user = scope(user_id)
  local ticket = next_ticket(user.lanes[lane_name], user)
  local engine_id = choose_engine(ticket, from_reserve, held)
  if not engine_id then return false, ticket end
  leave_line(ticket)
  grant(ticket, engine_id, lowest_counter)
  rank_user(user)
  return true
end

local function ready_at(rank, lane_name)
  local found = redis.call('ZRANGE', prefix .. 'ready:' .. lane_name, rank, rank, 'WITHSCORES')
  return found[1], tonumber(found[2])
end

-- A ticket whose model only some engines have holds back those engines, and no others.
local function try_grant_past(blocked, lane_name)
  local held = {}
  for rank = 1, MAX_PASSED_USERS do
    if not blocked.only then return false end
    for _, id in ipairs(blocked.only) do held[id] = true end
    local user_id, counter = ready_at(rank, lane_name)
    if not user_id then return false end
    local granted, ticket = try_grant(user_id, lane_name, false, counter, held)
    if granted then return true end
    blocked = ticket
  end
end

local function has_free_slot(own_pool)
  for _, engine in pairs(own_pool.engines) do
    if engine.used < engine.slots then return true end
  end
end

local function grant_one(own_pool)
  if own_pool.waiting == 0 or not has_free_slot(own_pool) then return false end
  local main = 'main:' .. own_pool.name
  local user_id, counter = ready_at('0', main)
  if not user_id then
    local idle = 'idle:' .. own_pool.name
    user_id, counter = ready_at('0', idle)
    return user_id and try_grant(user_id, idle, false, counter)
  end
  local granted, first = try_grant(user_id, main, false, counter)
  if granted or try_grant_past(first, main) then return true end
  if first.slots > 1 and not first.held_since and has_open_engine(first) then
    first.held_since = now
    keep_ticket(first)
  end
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
