-- Gives what is free to waiting tickets, in O(log users) for each grant. They are tried in this
-- order:
--   1. light tickets
--   2. the first in fair order, and then the user behind it. Those further back have had more
--      service, and would get ever more of it by passing
--   3. the idle lane, if no other ticket may start
-- Tickets of 1 and 2 pass the first in fair order only as far as room.lua lets them.

local call = require('call')
local evicted = require('evicted')
local lines = require('lines')
local N = require('numbers')
local records = require('records')
local room = require('room')
local tickets = require('tickets')
local dispatch, NOBODY = {}, {}

-- Returns whether an engine that serves the ticket is open or about to be. If one is, the ticket
-- waits for it and is not sent to an engine that is draining.
function dispatch.has_open_engine(ticket)
  for id, engine in pairs(records.pool(ticket.pool).engines) do
    if (engine.state == 'open' or engine.state == 'coming') and records.serves(ticket, id) then
      return true
    end
  end
end

local HAD_ITS_CONVERSATION, BORROWED = -1, 1000

-- Of the engines that have room, a ticket gets the one with the lowest rank. In their order:
--   1. the one that last served its conversation
--   2. the operator's own, the least loaded first
--   3. those that members run, likewise
--   4. the one that has just failed it
local function rank_of(ticket, engine, id)
  if id == ticket.failed_on then return math.huge end
  if ticket.history and id == ticket.history.engine then return HAD_ITS_CONVERSATION end
  local load = math.max(engine.used / engine.slots, engine.memory / (engine.kv_tokens or math.huge))
  return engine.borrowed and BORROWED + load or load
end

-- Chooses an engine for the ticket. Returns the engine's id and how many parts it can start, or
-- nil, nil and what is lacking. `firsts` maps each engine's id to the first ticket in fair order
-- that it serves.
local function choose_engine(ticket, firsts)
  local state = dispatch.has_open_engine(ticket) and 'open' or 'drain'
  local best, best_load, best_parts, shortage
  for id, engine in pairs(records.pool(ticket.pool).engines) do
    if engine.state == state and records.serves(ticket, id) then
      local parts, short = 1, nil
      if ticket.width > 0 then
        parts, short = room.parts_that_fit(ticket, engine, id, firsts[id] ~= ticket and firsts[id])
      end
      local load = rank_of(ticket, engine, id)
      if parts > 0 and (not best or load < best_load) then
        best, best_load, best_parts = id, load, parts
      end
      if short and short ~= 'prompt_lane' and firsts[id] == ticket then
        -- Room now stands empty for it. If it gives up, settle.lua charges for that.
        ticket.blocking_since = ticket.blocking_since or call.now
        ticket.blocked_share = room.share(ticket, engine) - 1 / engine.slots
      end
      shortage = short or shortage
    end
  end
  return best, best_parts, shortage
end

local function grant(ticket, engine_id, parts, first)
  local pool = records.pool(ticket.pool)
  if ticket.width > 0 then
    pool.granted_at, parts = call.now, math.min(parts, (lines.parts_by_limits(ticket)))
  end
  tickets.start(ticket, engine_id, parts, first)
  records.announce_grant(ticket)
end

-- Where nobody waits, a new ticket gets what the line would give it, without going through it.
-- A ticket that takes no slot never waits.
function dispatch.grant_at_once(ticket)
  local pool, standing, user = records.pool(ticket.pool), records.standing_of(ticket)
  if
    ticket.width > 0 and (pool.waiting + user.waiting > 0 or lines.parts_by_limits(ticket) < 1)
  then
    return
  end
  if evicted.must_wait(ticket) then return end
  local engine_id, parts = choose_engine(ticket, NOBODY)
  if not engine_id then return end
  if ticket.width > 0 then
    standing.counter = math.max(standing.counter, pool.virtual_time[ticket.lane])
    pool.virtual_time[ticket.lane] = standing.counter
  end
  grant(ticket, engine_id, parts)
  return true
end

-- Returns whether the ticket has left its line.
local function try_grant(ticket, firsts)
  if evicted.must_wait(ticket) then -- its conversation was evicted while it waited
    lines.leave(ticket)
    ticket.blocking_since = nil
    lines.join(ticket)
    return true
  end
  local pool = records.pool(ticket.pool)
  local engine_id, parts, shortage = choose_engine(ticket, firsts)
  if not engine_id then
    if shortage then records.note_wait(ticket, shortage) end
    pool.shortage = shortage or pool.shortage
    return
  end
  local first, standing, user = firsts[engine_id], records.standing_of(ticket)
  if first == ticket then
    pool.virtual_time[ticket.lane] = math.max(pool.virtual_time[ticket.lane], standing.counter)
  end
  lines.leave(ticket)
  grant(ticket, engine_id, parts, first ~= ticket and first or nil)
  lines.rank(user)
  return true
end

-- Grants one of the first few waiting light tickets, or takes one that may not start out of the
-- index, until lines.rank puts it back. Returns whether it did either.
local function grant_light(pool, firsts)
  local key = call.prefix .. 'light:' .. pool.name
  for _, id in ipairs(redis.call('ZRANGE', key, 0, N.LOOKAHEAD - 1)) do
    local ticket = records.find_ticket(id)
    if not ticket or ticket.engine or lines.parts_by_limits(ticket) < 1 then
      return redis.call('ZREM', key, id)
    end
    if try_grant(ticket, firsts) then return true end
  end
end

-- Maps each engine's id to the first ticket in fair order that it serves. The second value is the
-- highest of those tickets' ranks.
local function first_in_order(pool, name)
  local firsts, deepest = {}, 0
  for id in pairs(pool.engines) do
    for rank = 0, N.MOST_SKIPPED do
      local ticket = lines.ready_at(rank, name)
      if not ticket or records.serves(ticket, id) then
        firsts[id], deepest = ticket, math.max(deepest, rank)
        break
      end
    end
  end
  return firsts, deepest
end

-- Returns whether it has changed anything, so that another round may grant more.
local function grant_one(pool)
  local to_reread = evicted.take_next(pool)
  if to_reread then lines.enter(to_reread) end
  local is_main = redis.call('EXISTS', call.prefix .. 'ready:main:' .. pool.name) == 1
  local name = (is_main and 'main:' or 'idle:') .. pool.name
  local firsts, deepest = first_in_order(pool, name)
  if is_main and grant_light(pool, firsts) then return true end
  for rank = 0, deepest + 1 do
    local ticket = lines.ready_at(rank, name)
    if not ticket or try_grant(ticket, firsts) then return ticket end
    -- If it lacks a single slot, so do those behind it.
    if rank == deepest and ticket.width == 1 and ticket.waited_for == 'slots' then return end
  end
end

-- Runs over every pool that the script has touched. The list grows if a grant touches another.
function dispatch.run()
  for _, pool in ipairs(records.touched_pools()) do
    repeat
    until pool.waiting == 0 or not grant_one(pool)
  end
end

return dispatch
