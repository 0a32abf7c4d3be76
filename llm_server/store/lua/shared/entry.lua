-- How a ticket enters a pool: when it is admitted, and when it moves to a fallback.

local conversations = require('conversations')
local dispatch = require('dispatch')
local limits = require('limits')
local lines = require('lines')
local meter = require('meter')
local N = require('numbers')
local records = require('records')
local tickets = require('tickets')
local entry = {}

local function refusal_by_engines(ticket, pool)
  if not dispatch.has_open_engine(ticket) then return { cause = 'no_engine' } end
  local largest = 0
  for id, engine in pairs(pool.engines) do
    if records.serves(ticket, id) then
      largest = math.max(largest, engine.kv_tokens or math.huge)
    end
  end
  -- Refuse a prompt that fits no engine's cache. Otherwise an engine would be emptied for it, only
  -- to refuse it. This uses the plain estimate, without the user's `density`: a refused prompt is
  -- never measured, so a density that is too high would never be corrected.
  local size, least = ticket.width > 0 and ticket.size or 0, ticket.least_output or 0
  if size * (ticket.exact_size and 1 or N.SURE_SHARE) + least > largest then
    return { cause = 'never_fits', limit = largest, needed = size + least }
  end
end

-- Lowers the prompt's tokens, as limits count them, by what the cache is expected to save.
local function discount_cached(ticket, pool, cached_weight)
  -- A price has no discount, so a budget must reserve all of them.
  if not (ticket.history and pool.reports_cache) or ticket.price_rates then return end
  local share = conversations.cached_tokens(ticket)
    / math.max(conversations.prompt_tokens(ticket), 1)
  ticket.prompt = math.ceil(ticket.prompt * (1 - share * (1 - cached_weight)))
end

-- The refusal by its engines or its limits, if any. It writes nothing to Redis.
function entry.check(args, networks_used)
  local ticket, pool = args.ticket, records.pool(args.ticket.pool)
  conversations.find_history(ticket)
  discount_cached(ticket, pool, args.cached_weight)
  return refusal_by_engines(ticket, pool) or limits.check(args, networks_used)
end

-- Grants the ticket, or puts it in its line. If it waits, returns its place and its expected wait.
function entry.enter(ticket)
  tickets.arrive(ticket)
  if not dispatch.grant_at_once(ticket) then
    lines.join(ticket)
    dispatch.run()
  end
  if ticket.engine then
    ticket.waited_for = nil -- it may have been passed over, and then granted, in this same call
    return
  end
  local place, expected = require('forecast').of(ticket)
  local is_at_limit = lines.parts_by_limits(ticket) < 1
  ticket.waited_for = is_at_limit and 'own_limit'
    or ticket.waited_for
    or records.pool(ticket.pool).shortage
    or 'turn'
  return place, expected
end

-- The fields of Admission in store/queue.py.
function entry.answer(ticket, expected)
  return {
    prompt = ticket.prompt,
    output = ticket.output,
    lane = ticket.lane,
    forecast = expected,
    waits_for = ticket.waited_for,
    left = meter.allowance(ticket),
    token_rate = records.pool(ticket.pool).token_rate or N.TOKEN_RATE,
  }
end

return entry
