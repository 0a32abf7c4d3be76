-- Checks every limit, reserves tokens, puts a ticket in its line, and grants it if it can start.
-- In:  ticket, and max_size, max_wait, network, strict, over_quota, cached_weight
-- Out: stale | refused {cause, limit, wait, needed, left, scope} | prompt, output, lane, token_rate,
--      forecast; and `left`. A second value of true says that nothing has changed.
-- A refusal spends nothing. Sent twice, it admits once.

local call, conversations, dispatch = require('call'), require('conversations'), require('dispatch')
local limits, lines, meter, N = require('limits'), require('lines'), require('meter'), require('numbers')
local receipts, records, tickets = require('receipts'), require('records'), require('tickets')

local NETWORK_SECONDS = 8 * 86400
local MAX_NETWORKS = 1000

local function refusal_by_engines(ticket, pool)
  if not dispatch.has_open_engine(ticket) then return {cause = 'no_engine'} end
  local largest = 0
  for id, engine in pairs(pool.engines) do
    if records.serves(ticket, id) then largest = math.max(largest, engine.kv_tokens or math.huge) end
  end
  -- Refuse a prompt that fits no engine's cache. Otherwise an engine would be emptied for it, only to refuse
  -- it. This uses the plain estimate, without the user's `density`: a refused prompt is never measured, so a
  -- density that is too high would never be corrected.
  local size, least = ticket.width > 0 and ticket.size or 0, ticket.least_output or 0
  if size * (ticket.exact_size and 1 or N.SURE_SHARE) + least > largest then
    return {cause = 'never_fits', limit = largest, needed = size + least}
  end
end

-- Returns a refusal if a ticket that has to wait exceeds a `queued` limit, the queue's size or the client's
-- longest wait.
local function refusal_by_queue(ticket, pool, args, place, seconds)
  local scopes, rules = meter.scopes_of(ticket)
  for i, scope in ipairs(scopes) do
    -- One person's backlog must not use up a front end's whole line.
    local exempt = ticket.person and rules[i].kind ~= 'person' and records.scope(ticket.person).waiting == 1
    local is_counted = not exempt and not ticket.in_batch
    if is_counted and meter.count_in(scope, rules[i], 'waiting', ticket.lane) > (rules[i].limits.queued or math.huge) then
      return {cause = 'queued', limit = rules[i].limits.queued, wait = 1000 * seconds / place, scope = rules[i].kind}
    end
  end
  if records.in_lane(pool, 'waiting', ticket.lane) > args.max_size then
    return {cause = 'max_size', limit = args.max_size, wait = 1000 * seconds / place}
  elseif seconds > (args.max_wait or math.huge) then
    return {cause = 'max_wait', limit = seconds, wait = 1000 * (seconds - args.max_wait)}
  end
end

-- Lowers the prompt's tokens, as limits count them, by what the cache is expected to save.
local function discount_cached(ticket, pool, cached_weight)
  if not (ticket.history and pool.reports_cache) then return end
  local share = conversations.cached_tokens(ticket) / math.max(conversations.prompt_tokens(ticket), 1)
  ticket.prompt = math.ceil(ticket.prompt * (1 - share * (1 - cached_weight)))
end

return function(args)
  local ticket = args.ticket
  if receipts.is_stale(ticket) then return {stale = true}, true end
  local earlier = records.find_ticket(ticket.id) or redis.call('SISMEMBER', call.done_key, ticket.id) == 1 and ticket
  if earlier then
    return {prompt = earlier.prompt, output = earlier.output, lane = earlier.lane, left = meter.allowance(earlier)}, true
  end

  local pool, networks = records.pool(ticket.pool), call.prefix .. 'networks:' .. call.today .. ':' .. ticket.key
  local networks_used = args.network and redis.call('SISMEMBER', networks, args.network) == 0 and redis.call('SCARD', networks)
  conversations.find_history(ticket)
  discount_cached(ticket, pool, args.cached_weight)
  local refusal = refusal_by_engines(ticket, pool) or limits.check(args, networks_used)
  if refusal then return {refused = refusal, left = meter.allowance(ticket)}, true end

  tickets.arrive(ticket)
  if not dispatch.grant_at_once(ticket) then
    lines.join(ticket)
    dispatch.run()
  end
  local place, expected
  if ticket.engine then
    ticket.waited_for = nil -- it may have been passed over, and then granted, in this same call
  else
    place, expected = require('forecast').of(ticket)
    ticket.waited_for = lines.parts_by_limits(ticket) < 1 and 'own_limit' or ticket.waited_for or pool.shortage or 'turn'
    refusal = refusal_by_queue(ticket, pool, args, place, expected)
  end
  if refusal then
    lines.leave(ticket)
    tickets.depart(ticket)
    dispatch.run()
    return {refused = refusal, left = meter.allowance(ticket)}
  end

  meter.reserve(ticket)
  if networks_used and networks_used < MAX_NETWORKS then
    redis.call('SADD', networks, args.network)
    redis.call('EXPIRE', networks, NETWORK_SECONDS)
  end
  return {
    prompt = ticket.prompt, output = ticket.output, lane = ticket.lane, forecast = expected,
    left = meter.allowance(ticket), token_rate = pool.token_rate or N.TOKEN_RATE,
  }
end
