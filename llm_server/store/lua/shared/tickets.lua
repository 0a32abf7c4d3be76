-- A ticket's changes of state, and what each costs its user in fair order (docs/fairness.md).

local call, costs, lines, maths = require('call'), require('costs'), require('lines'), require('maths')
local meter, N, records, room = require('meter'), require('numbers'), require('records'), require('room')
local tickets, now = {}, call.now

function tickets.service_of(prompt, output)
  return prompt + costs.OUTPUT_WEIGHT * output
end

-- Sets the service that the ticket's present batch has received so far.
function tickets.charge(ticket, service)
  local standing = records.standing_of(ticket)
  standing.counter, ticket.service = standing.counter + (service - (ticket.service or 0)) / ticket.weight, service
end

-- Returns the service that this many slots could have produced since the time `since`, at the pool's usual
-- token rate.
function tickets.slot_service(ticket, slots, since)
  return tickets.service_of(0, (records.pool(ticket.pool).token_rate or N.TOKEN_RATE) * slots * (now - since) / 1000)
end

-- Returns `service`, raised to what the ticket's slots could have produced since its grant, so that a stalled
-- request is not cheap. Engines with a pacer are exempt, because the pacer pauses requests on purpose.
function tickets.at_least_slot_time(ticket, service)
  local engine = records.engine_of(ticket)
  if engine and engine.paced then return service end
  return math.max(service, tickets.slot_service(ticket, records.slots_taken(ticket), ticket.granted))
end

function tickets.prompt_work(ticket)
  return ticket.tokens and math.max(ticket.tokens - ticket.cached, 0) * ticket.batch or ticket.prompt
end

local function count_running(ticket, change)
  meter.add_to_counts(ticket, 'running', change * (records.counts_as_one(ticket) and 1 or records.slots_taken(ticket)))
end

-- The ticket becomes one of its user's live ones.
function tickets.arrive(ticket)
  local line, user = records.line_of(ticket)
  if line.waiting == 0 then line.pace, line.moved_at = now - (line.moved_at or 0) < N.PACE_MEMORY and line.pace or 0, now end
  line.live = (line.live or 0) + 1
  lines.give_place(ticket)
  if ticket.position then records.habits_of(ticket).served = ticket.position + ticket.prompt end
  user.concurrent, user.weight, ticket.process = ticket.limits.concurrent, ticket.weight, call.caller
end

-- Starts `parts` parts of the ticket on an engine, and charges its user the expected service in advance. If
-- the ticket starts ahead of the first ticket in fair order, `first` is that ticket.
function tickets.start(ticket, engine_id, parts, first)
  local line = records.line_of(ticket)
  ticket.engine, ticket.granted, ticket.batch, ticket.blocking_since = engine_id, now, parts, nil
  room.take(ticket, first)
  count_running(ticket, 1)
  local expected = math.min(N.GROWTH, ticket.output) * records.slots_taken(ticket)
  tickets.charge(ticket, tickets.service_of(tickets.prompt_work(ticket), expected))
  line.position = ticket.position and math.max(line.position or 0, ticket.position) or line.position
  line.pace, line.moved_at = maths.blend(line.pace or 0, (now - (line.moved_at or now)) / 1000, N.PACE_STEP), now
  records.keep_ticket(ticket)
end

-- Takes the ticket out of its line, or off its engine at the final charge `service`.
function tickets.withdraw(ticket, service)
  if not ticket.engine then return lines.leave(ticket) end
  tickets.charge(ticket, service)
  count_running(ticket, -1)
  room.give_back(ticket)
  lines.release_held(ticket)
  ticket.engine, ticket.batch, ticket.service, ticket.begun, ticket.made = nil, nil, nil, nil, nil
end

-- Deletes a ticket that has been withdrawn, and updates its user's line. `service` is the total that the
-- ticket was billed.
function tickets.depart(ticket, service)
  local line, user = records.line_of(ticket)
  local habits = ticket.position and records.habits_of(ticket)
  if habits then habits.served = (habits.served or 0) + service - ticket.prompt end
  line.live = math.max(0, (line.live or 0) - 1)
  records.delete_ticket(ticket)
  lines.rank(user)
end

return tickets
