-- An engine's room is its slots and its memory. This says what a ticket takes of it, and what fits.

local cache = require('cache')
local call = require('call')
local conversations = require('conversations')
local N = require('numbers')
local reading = require('reading')
local records = require('records')
local room = {}

function room.memory_reserve(engine)
  local longest_question = N.RESERVE + cache.fixed_tokens(engine, N.RESERVE)
  return math.min(longest_question, math.floor(engine.kv_tokens * N.RESERVE_PART))
end

-- A light ticket gets a small estimate, because a full engine preempts heavy requests first.
local function likely_reply(ticket)
  local longest = records.habits_of(ticket).peak_output
  if ticket.light and (longest or 0) <= N.LONG_REPLY then return N.GROWTH end
  return longest and 2 * longest or N.UNKNOWN_REPLY
end

-- Returns the cache tokens to set aside for one part of the ticket: its prompt and its likely
-- reply. A heartbeat raises the amount if the reply grows longer.
function room.memory_needed(ticket, engine)
  local likely = math.max(likely_reply(ticket), N.GROWTH, ticket.least_output or 0)
  local output = math.min(ticket.output, likely)
  local prompt = conversations.prompt_tokens(ticket)
  local needed = prompt
    + ticket.width * (math.ceil(output) + cache.fixed_tokens(engine, prompt + output))
  return math.max(math.min(needed, engine.kv_tokens - room.memory_reserve(engine)), 1)
end

-- The share of the engine that one part takes: of its slots, or of its memory if that is more.
function room.share(ticket, engine)
  return math.max(
    ticket.width / engine.slots,
    engine.kv_tokens and room.memory_needed(ticket, engine) / engine.kv_tokens or 0
  )
end

-- Tickets that pass the first in fair order are counted in three classes. Each class's count
-- includes those before it, so that none is crowded out by a later one.
local SHORT_LIGHT, LONG_LIGHT, HEAVY = 1, 2, 3

local function class_of(ticket)
  if not ticket.light then return HEAVY end
  return conversations.prompt_tokens(ticket) > N.LONG_PROMPT and LONG_LIGHT or SHORT_LIGHT
end

-- The functions below take one `kind` of room, slots or memory. `stock` is what the engine has of
-- it: its size, what is used, the idle lane's part of that, and the reserve.
local function stock_of(kind, ticket, engine)
  if kind == 'slots' then
    return {
      size = engine.slots,
      used = engine.used,
      idle = engine.idle_used,
      reserve = engine.reserved,
    }
  end
  return {
    size = engine.kv_tokens,
    -- Only a short prompt may use the memory by which others have outgrown their estimates.
    used = engine.memory - (ticket.is_short and engine.growth or 0),
    idle = engine.idle_memory,
    reserve = room.memory_reserve(engine),
  }
end

-- What a ticket may count as free beside a pacer, which takes room back when it is needed.
local function given_by_pacer(kind, stock, ticket, engine)
  if ticket.lane == 'idle' then
    local has_own_slots = kind == 'slots' and engine.idle_slots
    return has_own_slots and engine.idle_slots + stock.reserve - stock.size or 0
  end
  if kind == 'slots' or not ticket.light then return stock.idle end
  -- A script's work is preempted for a light ticket. That work is done again, so it is bounded.
  return stock.idle + math.min(engine.script_memory, stock.size * N.MOST_PREEMPTED)
end

-- What is left for tickets that pass `first`, the first ticket in fair order.
local function left_for_passing(kind, stock, ticket, engine, first)
  -- They leave enough for it, so it waits only for tickets that were running before it.
  local most = stock.size - (kind == 'slots' and first.width or room.memory_needed(first, engine))
  -- They hold no more of the engine than it needs, so most room is given out in fair order. A
  -- light ticket's memory is exempt, since a cached prompt is large.
  if kind == 'slots' or not ticket.light then
    most = math.min(most, math.ceil(room.share(first, engine) * stock.size) + stock.reserve)
  end
  return most - (engine.passed and engine.passed[kind][class_of(ticket)] or 0)
end

-- Returns the room that is open to this ticket, and how much of it must stay as the reserve.
--   1. It starts from what is free.
--   2. A pacer adds what it can take back.
--   3. Without one, idle work that cannot be stopped gets at most half of the engine.
--   4. A ticket that would pass `first` gets only what is left for passing.
local function open_room(kind, ticket, engine, first)
  local stock = stock_of(kind, ticket, engine)
  local open = stock.size - stock.used
  if engine.paced then
    open = open + given_by_pacer(kind, stock, ticket, engine)
  elseif ticket.lane == 'idle' and not ticket.stoppable then
    open = math.min(open, stock.size / 2 - stock.idle + stock.reserve)
  end
  if first then open = math.min(open, left_for_passing(kind, stock, ticket, engine, first)) end
  return open, stock.reserve * (1 - (ticket.reserve_share or 0))
end

local function parts_by_slots(ticket, engine, first)
  local open, reserve = open_room('slots', ticket, engine, first)
  -- A single reserved slot goes to any newcomer, but not to their second request.
  local is_second = ticket.light and records.running_tickets(ticket) > 0
  reserve = is_second and math.ceil(reserve) or math.floor(reserve)
  local parts = math.floor((open - reserve) / ticket.width)
  -- Else a ticket that was made before `slots` was lowered would block the line for ever.
  if engine.used == 0 and not first then return math.max(parts, 1) end
  return parts
end

local function parts_by_memory(ticket, engine, first)
  local needed = room.memory_needed(ticket, engine)
  local open, reserve = open_room('memory', ticket, engine, first)
  local parts = math.floor((open - reserve) / needed)
  -- If only short prompts run, they may be in the reserve already, and waiting would not help.
  local may_use_reserve = engine.large == 0 and not first
  if may_use_reserve and (needed <= open or engine.used == 0) then return math.max(parts, 1) end
  return parts
end

-- Returns how many parts of the ticket the engine can start now. If none, it returns 0 and what is
-- lacking. It checks slots, then memory, then the limit on readers.
function room.parts_that_fit(ticket, engine, engine_id, first)
  local parts = math.min(ticket.parts, parts_by_slots(ticket, engine, first))
  if parts < 1 then return 0, 'slots' end
  if not engine.kv_tokens then return parts end
  parts = math.min(parts, parts_by_memory(ticket, engine, first))
  if parts < 1 then return 0, 'memory' end
  parts = math.min(parts, reading.parts_that_fit(ticket, engine, engine_id))
  return parts, parts < 1 and 'prompt_lane' or nil
end

-- Changes what a running ticket holds.
function room.add(ticket, engine, slots, memory)
  engine.used, engine.memory = engine.used + slots, engine.memory + memory
  ticket.memory = ticket.memory and ticket.memory + memory
  if ticket.returns then engine.turn_memory = engine.turn_memory + memory end
  if ticket.lane == 'main' and not (ticket.light or ticket.returns) then
    engine.script_memory = engine.script_memory + memory
  end
  if ticket.lane == 'idle' then
    engine.idle_used, engine.idle_memory = engine.idle_used + slots, engine.idle_memory + memory
  end
  local passed = engine.passed
  if not (passed and passed.since == ticket.passed) then return end
  for class = ticket.class, HEAVY do
    passed.slots[class] = passed.slots[class] + slots
    passed.memory[class] = passed.memory[class] + memory
  end
end

function room.take(ticket, first)
  local engines = records.pool(ticket.pool).engines
  local engine = engines[ticket.engine] or records.new_engine() -- a restored ticket's may be gone
  engines[ticket.engine] = engine
  if first then
    engine.passed = engine.passed or { since = call.now, slots = { 0, 0, 0 }, memory = { 0, 0, 0 } }
    ticket.passed, ticket.class = engine.passed.since, class_of(ticket)
  elseif
    engine.passed
    and not ticket.light
    and call.now - engine.passed.since > N.PASSED_MEMORY
  then
    engine.passed = nil
  end
  ticket.tokens = conversations.prompt_tokens(ticket)
  ticket.cached = conversations.cached_tokens(ticket, ticket.engine)
  if ticket.history then
    ticket.history.expected = conversations.surviving_tokens(ticket, ticket.engine)
    cache.remove(ticket.history)
  end
  ticket.memory = engine.kv_tokens and ticket.width > 0 and 0 or nil
  local memory = ticket.memory and room.memory_needed(ticket, engine) * ticket.slice or 0
  room.add(ticket, engine, records.slots_taken(ticket), memory)
  if not ticket.memory then return end
  if not ticket.is_short then engine.large = engine.large + 1 end
  if not ticket.begun then
    reading.begin(ticket, engine, math.max(ticket.tokens - ticket.cached, 1))
  end
end

function room.give_back(ticket)
  local engines = records.pool(ticket.pool).engines
  local engine = engines[ticket.engine]
  if not engine then return end -- it has left, and this ticket took no slot of it
  if ticket.memory and not ticket.is_short then
    engine.large, engine.growth = engine.large - 1, engine.growth - (ticket.growth or 0)
  end
  reading.finish(ticket, engine)
  room.add(ticket, engine, -records.slots_taken(ticket), -(ticket.memory or 0))
  ticket.memory, ticket.growth, ticket.passed = nil, nil, nil
  if engine.used > 0 then return end
  engine.passed = nil
  if not engine.state then engines[ticket.engine] = nil end
end

return room
