-- Checks every limit, reserves tokens, puts a ticket in its line, and grants it if it can start.
-- In:  ticket, and max_size, max_wait, network, strict, over_quota, cached_weight
-- Out: stale | refused {cause, limit, wait, needed, left, scope} | prompt, output, lane,
--      token_rate, forecast; and `left`. A second value of true says that nothing has changed.
-- A refusal spends nothing. Sent twice, it admits once.

local call = require('call')
local dispatch = require('dispatch')
local entry = require('entry')
local lines = require('lines')
local meter = require('meter')
local receipts = require('receipts')
local records = require('records')
local tickets = require('tickets')

local NETWORK_SECONDS = 8 * 86400
local MAX_NETWORKS = 1000

-- Returns a refusal if a ticket that has to wait exceeds a `queued` limit, the queue's size or the
-- client's longest wait.
local function refusal_by_queue(ticket, pool, args, place, seconds)
  local scopes, rules = meter.scopes_of(ticket)
  for i, scope in ipairs(scopes) do
    -- One person's backlog must not use up a front end's whole line.
    local exempt = ticket.person
      and rules[i].kind ~= 'person'
      and records.scope(ticket.person).waiting == 1
    local is_counted = not exempt and not ticket.in_batch
    if
      is_counted
      and meter.count_in(scope, rules[i], 'waiting', ticket.lane)
        > (rules[i].limits.queued or math.huge)
    then
      return {
        cause = 'queued',
        limit = rules[i].limits.queued,
        wait = 1000 * seconds / place,
        scope = rules[i].kind,
      }
    end
  end
  if records.in_lane(pool, 'waiting', ticket.lane) > args.max_size then
    return { cause = 'max_size', limit = args.max_size, wait = 1000 * seconds / place }
  elseif seconds > (args.max_wait or math.huge) then
    return { cause = 'max_wait', limit = seconds, wait = 1000 * (seconds - args.max_wait) }
  end
end

return function(args)
  local ticket = args.ticket
  if receipts.is_stale(ticket) then return { stale = true }, true end
  local earlier = records.find_ticket(ticket.id)
    or redis.call('SISMEMBER', call.done_key, ticket.id) == 1 and ticket
  if earlier then
    return {
      prompt = earlier.prompt,
      output = earlier.output,
      lane = earlier.lane,
      left = meter.allowance(earlier),
    },
      true
  end

  local pool = records.pool(ticket.pool)
  local networks = call.prefix .. 'networks:' .. call.today .. ':' .. ticket.key
  local networks_used = args.network
    and redis.call('SISMEMBER', networks, args.network) == 0
    and redis.call('SCARD', networks)
  local refusal = entry.check(args, networks_used)
  if refusal then return { refused = refusal, left = meter.allowance(ticket) }, true end

  local place, expected = entry.enter(ticket)
  refusal = place and refusal_by_queue(ticket, pool, args, place, expected)
  if refusal then
    lines.leave(ticket)
    tickets.depart(ticket)
    dispatch.run()
    return { refused = refusal, left = meter.allowance(ticket) }
  end

  meter.reserve(ticket)
  if networks_used and networks_used < MAX_NETWORKS then
    redis.call('SADD', networks, args.network)
    redis.call('EXPIRE', networks, NETWORK_SECONDS)
  end
  return entry.answer(ticket, expected)
end
