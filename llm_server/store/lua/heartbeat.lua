-- Renews the caller's lease, makes Redis agree with its tickets, and reaps dead processes.
-- In:  live {ticket id: tokens made so far, or null if it waits}, lease, interval (ms)
-- Out: missing {id: true}, stopped {id: its new attempt}, engines_version, and the grants that the
--      caller has not heard of
-- Charges and memory are only ever raised here.

local call = require('call')
local dispatch = require('dispatch')
local lines = require('lines')
local meter = require('meter')
local N = require('numbers')
local prices = require('prices')
local reading = require('reading')
local records = require('records')
local registry = require('registry')
local room = require('room')
local tickets = require('tickets')
local prefix, args, now = call.prefix, call.args, call.now

local FORGET_ENGINE_AFTER = 600000

local function owned(process)
  local by_id, flat = {}, redis.call('HGETALL', prefix .. 'owned:' .. process)
  for i = 1, #flat, 2 do
    by_id[flat[i]] = flat[i + 1]
  end
  return by_id
end

-- For a ticket that its process lost: nothing is charged.
local function drop(ticket)
  tickets.withdraw(ticket, 0)
  meter.settle(ticket, meter.FREE, false)
  tickets.depart(ticket)
end

local function note_progress(ticket, made)
  local engine, slots = records.engine_of(ticket), records.slots_taken(ticket)
  local parts = ticket.slice
  local price = prices.of_tokens(ticket, parts, ticket.tokens * parts, ticket.cached * parts, made)
  local service = ticket.width > 0 and prices.at_least_slot_time(ticket, price) or 0
  if service > ticket.service then
    tickets.charge(ticket, service)
    lines.rank(records.scope(ticket.user))
  end
  if
    ticket.reader_kind
    and (made > 0 and ticket.slice == 1 or now - ticket.granted > N.LONGEST_READING)
  then
    reading.finish(ticket, engine)
  end
  if not ticket.memory or made <= (ticket.made or 0) then return end
  local own = records.habits_of(ticket)
  if own.peak_output or made / slots > N.UNKNOWN_REPLY then
    own.peak_output = math.max(own.peak_output or 0, made / slots)
  end
  ticket.made = made
  local more = ticket.tokens * ticket.slice
    + math.min(made + N.GROWTH * slots, ticket.output * slots)
    - ticket.memory
  if more <= 0 then return end
  room.add(ticket, engine, 0, more)
  if not ticket.is_short then
    engine.growth, ticket.growth = engine.growth + more, (ticket.growth or 0) + more
  end
end

-- On an engine without a pacer, the idle lane's tickets go back in line, uncharged and the newest
-- first, for as long as somebody else waits for their room.
local function stop_idle(running)
  local stopped = {}
  table.sort(running, function(one, other)
    return one.sequence > other.sequence
  end)
  for _, ticket in ipairs(running) do
    local first, engine = lines.ready_at(0, 'main:' .. ticket.pool), records.engine_of(ticket)
    local may_block = first and records.serves(first, ticket.engine) and not engine.paced
    local short = may_block and select(2, room.parts_that_fit(first, engine, ticket.engine))
    if short and (short ~= 'prompt_lane' or ticket.reader_kind) then
      tickets.withdraw(ticket, 0)
      ticket.attempt = ticket.attempt + 1
      stopped[ticket.id] = ticket.attempt
      lines.join(ticket)
      dispatch.run()
    end
  end
  return stopped
end

-- Returns whether processes with expired leases may be removed now. If no process at all has sent a
-- heartbeat for a while, Redis itself was probably unreachable, so all processes first get time to
-- renew their leases.
local function may_reap()
  local clock = redis.call('HMGET', prefix .. 'heartbeat', 'last', 'reap_from')
  local reap_from = tonumber(clock[2]) or 0
  if now - (tonumber(clock[1]) or 0) > 2 * args.interval then
    reap_from = now + 2 * args.interval
  end
  redis.call('HSET', prefix .. 'heartbeat', 'last', now, 'reap_from', reap_from)
  return now >= reap_from
end

redis.call('ZADD', prefix .. 'processes', now + args.lease, call.caller)

local missing, stoppable, known = {}, {}, owned(call.caller)
for id, grant in pairs(known) do
  local made = args.live[id]
  local runs = type(made) == 'number' and made >= 0
  if not made then
    drop(records.find_ticket(id))
  elseif grant ~= '' and not runs then
    records.announce_grant(records.find_ticket(id), grant)
  elseif grant ~= '' then
    local ticket = records.find_ticket(id)
    note_progress(ticket, made)
    if ticket.lane == 'idle' and ticket.stoppable and ticket.width > 0 then
      stoppable[#stoppable + 1] = ticket
    end
  elseif runs then
    missing[id] = true -- it runs, and Redis has lost its grant
  end
end
for id in pairs(args.live) do
  if not known[id] then missing[id] = true end
end
for _, id in ipairs(redis.call('SMEMBERS', call.done_key)) do
  if not args.live[id] then call.gather('SREM', call.done_key, id) end
end

if may_reap() then
  for _, process in ipairs(redis.call('ZRANGEBYSCORE', prefix .. 'processes', '-inf', now)) do
    for id in pairs(owned(process)) do
      drop(records.find_ticket(id))
    end
    registry.remove_worker(process)
    redis.call('ZREM', prefix .. 'processes', process)
  end
  for _, record in pairs(registry.read()) do
    if record.left_at and now - record.left_at > FORGET_ENGINE_AFTER then
      registry.forget(record, false)
    end
  end
end
registry.end_holds_that_are_over()
-- All pools, in case the process that was told when to wake the queue has died.
records.read_all_pools()
dispatch.run()
local stopped = stop_idle(stoppable)
return records.finish({
  missing = missing,
  stopped = stopped,
  engines_version = redis.call('GET', prefix .. 'engines_version'),
})
