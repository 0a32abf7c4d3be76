-- Each user's line of waiting tickets, and the two indexes of those that may start: `ready` has
-- users in fair order, and `light` has tickets. No search ever walks past a ticket that is at a
-- limit.

local call = require('call')
local evicted = require('evicted')
local meter = require('meter')
local records = require('records')
local lines, prefix = {}, call.prefix

lines.HELD = 2 ^ 200 -- the place in its line of a ticket whose key or person is at its limit
lines.LIGHT_CLASS = 2 ^ 40 -- the places of one class in the `light` index
-- A front end's line goes by GPU time, in ticks. Tickets of one tick go by their sequence.
local TICKS_PER_SECOND, PLACES_PER_TICK = 10000, 2 ^ 18
-- By the share of the reserve that a light ticket may use.
local NEWCOMER, REGULAR, WITHOUT_RESERVE = 0, 1, 2
local LIGHT_CLASSES = { [1] = NEWCOMER, [0.5] = REGULAR, [0] = WITHOUT_RESERVE }

function lines.key(standing, user)
  return prefix .. 'line:' .. standing.name .. ':' .. user.id
end

local function held_key(standing, scope)
  return prefix .. 'held:' .. standing.name .. ':' .. scope.id
end

-- Returns how many parts (prompts of a list) of the ticket may start under the `concurrent` limits
-- of all its scopes. If a scope other than the user allows none, it returns 0 and that scope.
function lines.parts_by_limits(ticket)
  local parts, scopes, rules = math.huge, meter.scopes_of(ticket)
  for i, scope in ipairs(ticket.in_batch and {} or scopes) do
    -- The user's is that of their latest ticket.
    local limit = (i == 1 and scope or rules[i].limits).concurrent or math.huge
    local running = meter.count_in(scope, rules[i], 'running', ticket.lane)
    local own = ticket.counts_as_one and running < limit and math.huge
      or math.floor((limit - running) / ticket.width)
    if own < 1 and running > 0 and i > 1 then return 0, scope end
    parts = math.min(parts, math.max(own, running == 0 and 1 or 0))
  end
  return parts
end

-- Takes the first ticket that this scope's limit holds back, and returns it to its original place
-- in the user's line.
local function release_one(standing, user, scope)
  local id, place = unpack(redis.call('ZPOPMIN', held_key(standing, scope)))
  if id then redis.call('ZADD', lines.key(standing, user), 'XX', place, id) end
end

-- Returns the user's first waiting ticket that the `concurrent` limits allow to start, if any.
-- Tickets ahead of it that are blocked by another scope, such as a key or a person, are moved to
-- the back of the line and noted in that scope's `held` set.
function lines.next_ticket(standing, user)
  while standing.waiting > standing.evicted do
    local id, place =
      unpack(redis.call('ZRANGE', lines.key(standing, user), '0', '0', 'WITHSCORES'))
    local ticket = records.find_ticket(id)
    local parts, full = lines.parts_by_limits(ticket)
    if not full or tonumber(place) >= lines.HELD then return parts >= 1 and ticket or nil end
    redis.call('ZADD', lines.key(standing, user), lines.HELD, id)
    redis.call('ZADD', held_key(standing, full), place, id)
    redis.call('PEXPIRE', held_key(standing, full), call.DAY)
    full.holds = true
    -- The scopes before the full one have room, which this ticket cannot use. So each releases a
    -- ticket that it holds back: that may be another person's, or for another model.
    for _, scope in ipairs((meter.scopes_of(ticket))) do
      if scope == full then break end
      if scope.holds then release_one(standing, user, scope) end
    end
  end
end

-- Called when a ticket leaves its line or its engine. Each of its scopes that holds tickets back
-- returns the first of them to its place in the line.
function lines.release_held(ticket)
  local user = records.scope(ticket.user)
  for _, scope in ipairs((meter.scopes_of(ticket))) do
    for _, standing in pairs(scope.holds and user.lanes or {}) do
      redis.call('ZREM', held_key(standing, scope), ticket.id)
      release_one(standing, user, scope)
    end
    scope.holds = scope.waiting > 0 and scope.holds or nil
  end
end

-- Light tickets are tried by class, so that none waits behind those that are harder to fit. Within
-- a class, the one whose debt will be gone first comes first.
local function index_light(ticket)
  local place = LIGHT_CLASSES[ticket.reserve_share] * lines.LIGHT_CLASS + ticket.light_order
  redis.call('ZADD', prefix .. 'light:' .. ticket.pool, place, ticket.id)
end

-- Brings the indexes in line with the user's state. A user who becomes ready is lifted to virtual
-- time, so that time spent away, or at their own limit, earns no credit.
function lines.rank(user)
  for name, standing in pairs(user.lanes) do
    local ticket = lines.next_ticket(standing, user)
    if ticket then
      local virtual_time = records.pool(standing.pool).virtual_time[standing.kind]
      if not standing.ready then standing.counter = math.max(standing.counter, virtual_time) end
      redis.call('ZADD', prefix .. 'ready:' .. name, standing.counter, user.id)
      if ticket.light then index_light(ticket) end
    elseif standing.ready then
      redis.call('ZREM', prefix .. 'ready:' .. name, user.id)
      -- Dispatch will visit it: what was being saved for this user is free again.
      records.pool(standing.pool)
    end
    standing.ready = ticket ~= nil
  end
end

-- The next ticket of the user at this rank in fair order.
function lines.ready_at(rank, name)
  local user_id = redis.call('ZRANGE', prefix .. 'ready:' .. name, rank, rank)[1]
  return user_id and lines.next_ticket(records.scope(user_id).lanes[name], records.scope(user_id))
end

-- Sets the ticket's place in its user's line, which is at the back. A front end's line is kept in
-- fair order among its people instead: a ticket's `position` is the GPU time that its person will
-- have had when it starts.
function lines.give_place(ticket)
  local pool, line = records.pool(ticket.pool), records.line_of(ticket)
  pool.sequence = pool.sequence + 1
  ticket.sequence = pool.sequence
  if not (ticket.person or line.position) then return end
  ticket.position = math.max(records.habits_of(ticket).served or 0, line.position or 0)
  ticket.order = math.floor(ticket.position * TICKS_PER_SECOND) * PLACES_PER_TICK
    + ticket.sequence % PLACES_PER_TICK
end

local function count_waiting(ticket, change)
  local line, pool = records.line_of(ticket), records.pool(ticket.pool)
  line.waiting, pool.contended_at = line.waiting + change, call.now
  line.waiting_price = line.waiting > 0 and line.waiting_price + change * ticket.price or 0
  records.add_in_lane(pool, 'waiting', ticket.lane, change)
  meter.add_to_counts(ticket, 'waiting', change)
end

-- Puts a ticket that counts as waiting into its user's line.
function lines.enter(ticket)
  local line, user = records.line_of(ticket)
  redis.call('ZADD', lines.key(line, user), ticket.order or ticket.sequence, ticket.id)
  if ticket.light then index_light(ticket) end
  lines.rank(user)
end

function lines.join(ticket)
  count_waiting(ticket, 1)
  if not evicted.must_wait(ticket) then return lines.enter(ticket) end
  evicted.set_aside(ticket)
  lines.rank(records.scope(ticket.user))
end

function lines.leave(ticket)
  if ticket.is_aside then evicted.remove(ticket) end
  redis.call('ZREM', lines.key(records.line_of(ticket)), ticket.id)
  if ticket.light then redis.call('ZREM', prefix .. 'light:' .. ticket.pool, ticket.id) end
  count_waiting(ticket, -1)
  lines.release_held(ticket)
end

return lines
