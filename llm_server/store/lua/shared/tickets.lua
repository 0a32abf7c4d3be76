-- A ticket's changes of state, and what each costs its user in fair order (docs/fairness.md).

local call = require('call')
local conversations = require('conversations')
local light = require('light')
local lines = require('lines')
local maths = require('maths')
local meter = require('meter')
local N = require('numbers')
local prices = require('prices')
local records = require('records')
local room = require('room')
local tickets, now = {}, call.now

-- Sets the GPU time that the ticket's present slice has had so far.
function tickets.charge(ticket, service)
  local standing, more = records.standing_of(ticket), service - (ticket.service or 0)
  standing.counter, ticket.service = standing.counter + more / ticket.weight, service
  light.set_use(ticket, service)
end

local function count_running(ticket, change)
  local pool = records.pool(ticket.pool)
  meter.add_to_counts(
    ticket,
    'running',
    change * (ticket.counts_as_one and 1 or records.slots_taken(ticket))
  )
  if ticket.lane == 'idle' then return end
  pool.running = pool.running + change
  pool.running_price = pool.running > 0 and pool.running_price + change * ticket.price or 0
end

-- The ticket becomes one of its user's live ones.
function tickets.arrive(ticket)
  local pool, line, user = records.pool(ticket.pool), records.line_of(ticket)
  if line.waiting == 0 then
    line.pace, line.moved_at = now - (line.moved_at or 0) < N.PACE_MEMORY and line.pace or 0, now
  end
  records.add_ticket(ticket)
  line.live, ticket.returns = line.live + 1, conversations.will_return(ticket) or nil
  if ticket.returns then pool.turns = pool.turns + 1 end
  light.classify(ticket)
  lines.give_place(ticket)
  if ticket.position then
    ticket.advance = ticket.price
    records.habits_of(ticket).served = ticket.position + ticket.advance
  end
  user.concurrent = ticket.limits.concurrent
  user.weight = ticket.weight
  ticket.process = call.caller
end

-- Starts `parts` parts of the ticket on an engine, and charges its user the expected price in
-- advance. If the ticket starts ahead of the first ticket in fair order, `first` is that ticket.
function tickets.start(ticket, engine_id, parts, first)
  local line = records.line_of(ticket)
  ticket.engine, ticket.granted, ticket.slice, ticket.blocking_since = engine_id, now, parts, nil
  room.take(ticket, first)
  ticket.price = ticket.width > 0 and prices.expected(ticket, parts) or 0
  count_running(ticket, 1)
  tickets.charge(ticket, ticket.price)
  line.position = ticket.position and math.max(line.position or 0, ticket.position) or line.position
  line.pace = maths.blend(line.pace or 0, (now - (line.moved_at or now)) / 1000, N.PACE_STEP)
  line.moved_at = now
end

-- Takes the ticket out of its line, or off its engine at the final charge `service`.
function tickets.withdraw(ticket, service)
  if not ticket.engine then return lines.leave(ticket) end
  tickets.charge(ticket, service)
  count_running(ticket, -1)
  room.give_back(ticket)
  lines.release_held(ticket)
  ticket.served = (ticket.served or 0) + service
  ticket.engine, ticket.slice, ticket.service, ticket.begun, ticket.made = nil, nil, nil, nil, nil
  ticket.tokens = nil
  ticket.cached = nil
  ticket.used = nil
  ticket.debt = nil
  ticket.light_debt = nil
end

-- Deletes a ticket that has been withdrawn, and updates its user's line.
function tickets.depart(ticket)
  local pool, line, user = records.pool(ticket.pool), records.line_of(ticket)
  if ticket.advance then
    local habits = records.habits_of(ticket)
    habits.served = (habits.served or 0) + (ticket.served or 0) - ticket.advance
  end
  light.set_use(ticket, ticket.service or 0) -- it may have left without having run
  line.live = line.live - 1
  if ticket.returns then pool.turns = pool.turns - 1 end
  records.delete_ticket(ticket)
  lines.rank(user)
end

return tickets
