-- An engine's room is its slots and its memory. This says what a ticket takes of it, and what fits.

local cache, call, conversations = require('cache'), require('call'), require('conversations')
local N, reading, records = require('numbers'), require('reading'), require('records')
local room = {}

function room.memory_reserve(engine)
  local fixed = math.max(cache.fixed_tokens(engine, N.RESERVE), N.RESERVE_QUESTIONS * cache.fixed_tokens(engine, 1))
  return math.min(N.RESERVE + fixed, math.floor(engine.kv_tokens * N.RESERVE_PART))
end

-- Returns the cache tokens to set aside for one part of the ticket: its prompt and its likely reply. A
-- heartbeat raises the amount if the reply grows longer. A light one gets a small estimate, because a full engine
-- preempts heavy requests first.
function room.memory_needed(ticket, engine)
  local peak = records.habits_of(ticket).peak_output
  local likely = ticket.light and (peak or 0) <= N.LONG_REPLY and N.GROWTH or peak and 2 * peak or N.UNKNOWN_REPLY
  local output = math.min(ticket.output, math.max(likely, N.GROWTH, ticket.least_output or 0))
  local prompt = conversations.prompt_tokens(ticket)
  local needed = prompt + ticket.width * (math.ceil(output) + cache.fixed_tokens(engine, prompt + output))
  return math.max(math.min(needed, engine.kv_tokens - room.memory_reserve(engine)), 1)
end

-- The share of the engine that one part takes: of its slots, or of its memory if that is more.
function room.share(ticket, engine)
  return math.max(ticket.width / engine.slots, engine.kv_tokens and room.memory_needed(ticket, engine) / engine.kv_tokens or 0)
end

-- Tickets that pass the first in fair order are counted in three classes. Each class's count includes
-- those before it, so that none is crowded out by a later one.
local SHORT_LIGHT, LONG_LIGHT, HEAVY = 1, 2, 3

local function class_of(ticket)
  if not ticket.light then return HEAVY end
  return conversations.prompt_tokens(ticket) > N.LONG_PROMPT and LONG_LIGHT or SHORT_LIGHT
end

-- Returns how much of one `kind` of room, slots or memory, is open to this ticket; and how much of that it must
-- leave as the reserve. `first` is the first ticket in fair order, if this one would pass it.
local function open_room(kind, ticket, engine, first)
  local size, used, idle_used, reserve = engine.slots, engine.used, engine.idle_used, engine.reserved
  if kind == 'memory' then
    -- Only a short prompt may use the memory by which others have outgrown their estimates.
    size, used = engine.kv_tokens, engine.memory - (ticket.is_short and engine.growth or 0)
    idle_used, reserve = engine.idle_memory, room.memory_reserve(engine)
  end
  local open = size - used
  if engine.paced then -- the pacer takes the idle lane's room back, so that lane may have more slots, and no reserve
    local more = kind == 'slots' and engine.idle_slots and engine.idle_slots + reserve - size or 0
    open = open + (ticket.lane == 'main' and idle_used or more)
    -- It also preempts a script's work for a light ticket. What that loses is read again, so it is bounded.
    if kind == 'memory' and ticket.light then open = open + math.min(engine.script_memory, size * N.MOST_PREEMPTED) end
  elseif ticket.lane == 'idle' and not ticket.stoppable then -- its room cannot be taken back
    open = math.min(open, size / 2 - idle_used + reserve)
  end
  -- All tickets that have passed must leave enough for `first` to fit, so it waits only for tickets that
  -- were running before it. They may also hold no larger a share of the engine than it needs, so most of
  -- the engine is given out in fair order. Only a light ticket's memory is exempt: a cached prompt is large.
  if first then
    local most = size - (kind == 'slots' and first.width or room.memory_needed(first, engine))
    local is_exempt = ticket.light and kind == 'memory'
    if not is_exempt then most = math.min(most, math.ceil(room.share(first, engine) * size) + reserve) end
    open = math.min(open, most - (engine.passed and engine.passed[kind][class_of(ticket)] or 0))
  end
  return open, reserve * (1 - (ticket.reserve_share or 0))
end

-- Returns how many parts of the ticket the engine can start now. If none, it returns 0 and what is lacking:
-- slots, memory or prompt_lane.
function room.parts_that_fit(ticket, engine, engine_id, first)
  local slots, reserved_slots = open_room('slots', ticket, engine, first)
  -- A single reserved slot goes to any newcomer, but not to their second request.
  local round = ticket.light and records.running_tickets(ticket) > 0 and math.ceil or math.floor
  local parts = math.min(ticket.parts, math.floor((slots - round(reserved_slots)) / ticket.width))
  -- Else a ticket that was made before `slots` was lowered would block the line for ever.
  if engine.used == 0 and not first then parts = math.max(parts, 1) end
  if parts < 1 then return 0, 'slots' end
  if not engine.kv_tokens then return parts end
  local needed, memory, reserve = room.memory_needed(ticket, engine), open_room('memory', ticket, engine, first)
  local allowed = memory - reserve
  -- If only short prompts are running, they may be in the reserve already. Waiting would then not help.
  if engine.large == 0 and not first and (needed <= memory or engine.used == 0) then allowed = math.max(allowed, needed) end
  if allowed < needed then return 0, 'memory' end
  parts = math.min(parts, math.floor(allowed / needed), reading.parts_that_fit(ticket, engine, engine_id))
  return parts, parts < 1 and 'prompt_lane' or nil
end

-- Changes what a running ticket holds.
function room.add(ticket, engine, slots, memory)
  engine.used, engine.memory = engine.used + slots, engine.memory + memory
  ticket.memory = ticket.memory and ticket.memory + memory
  if ticket.returns then engine.turn_memory = engine.turn_memory + memory end
  if ticket.lane == 'main' and not (ticket.light or ticket.returns) then engine.script_memory = engine.script_memory + memory end
  if ticket.lane == 'idle' then engine.idle_used, engine.idle_memory = engine.idle_used + slots, engine.idle_memory + memory end
  local passed = engine.passed
  if not (passed and passed.since == ticket.passed) then return end
  for class = ticket.class, HEAVY do
    passed.slots[class], passed.memory[class] = passed.slots[class] + slots, passed.memory[class] + memory
  end
end

function room.take(ticket, first)
  local engines = records.pool(ticket.pool).engines
  local engine = engines[ticket.engine] or records.new_engine() -- a restored ticket's may be gone
  engines[ticket.engine] = engine
  if first then
    engine.passed = engine.passed or {since = call.now, slots = {0, 0, 0}, memory = {0, 0, 0}}
    ticket.passed, ticket.class = engine.passed.since, class_of(ticket)
  elseif engine.passed and not ticket.light and call.now - engine.passed.since > N.PASSED_MEMORY then
    engine.passed = nil
  end
  ticket.tokens, ticket.cached = conversations.prompt_tokens(ticket), conversations.cached_tokens(ticket, ticket.engine)
  if ticket.history then
    ticket.history.expected = conversations.surviving_tokens(ticket, ticket.engine)
    cache.remove(ticket.history)
  end
  ticket.memory = engine.kv_tokens and ticket.width > 0 and 0 or nil
  room.add(ticket, engine, records.slots_taken(ticket), ticket.memory and room.memory_needed(ticket, engine) * ticket.batch or 0)
  if not ticket.memory then return end
  if not ticket.is_short then engine.large = engine.large + 1 end
  if not ticket.begun then reading.begin(ticket, engine, math.max(ticket.tokens - ticket.cached, 1)) end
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
