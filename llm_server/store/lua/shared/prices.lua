-- What a ticket costs in fair order: seconds of GPU time, at the prices that its engine's pacer has
-- learnt, or else at fixed ones. Prices in policy/costs.py describes them.

local call = require('call')
local conversations = require('conversations')
local costs = require('costs')
local N = require('numbers')
local records = require('records')
local prices = {}

-- The engine that runs the ticket. For one that waits, it is a likely one.
local function engine_for(ticket)
  local engines = records.pool(ticket.pool).engines
  local known = engines[ticket.engine or ticket.history and ticket.history.engine]
  return known or select(2, next(engines)) or {}
end

-- Of `parts` prompts that have these tokens together, and of all their replies.
function prices.of_tokens(ticket, parts, prompt, cached, output)
  local each = engine_for(ticket).prices or costs.FIXED_PRICES
  local new = math.max(prompt - cached, 0)
  local mean_depth = (cached + new / 2) / parts
  local mean_context = (prompt + output / math.max(ticket.width, 1) / 2) / parts
  return new * (each.read + each.pair * mean_depth)
    + output * (each.write + each.context * mean_context)
end

function prices.of_audio(ticket, seconds)
  local each = engine_for(ticket).prices or costs.FIXED_PRICES
  return seconds * costs.AUDIO_TOKENS_PER_SECOND * each.read
end

-- Of reading the next `parts` of the ticket, and of the start of their replies.
function prices.expected(ticket, parts)
  local tokens = ticket.tokens or conversations.prompt_tokens(ticket)
  local cached = ticket.cached or conversations.cached_tokens(ticket)
  local output = math.min(ticket.output, math.max(N.GROWTH, ticket.least_output or 0))
    * ticket.width
  local audio = prices.of_audio(ticket, ticket.audio_seconds or 0)
  return prices.of_tokens(ticket, parts, tokens * parts, cached * parts, output * parts) + audio
end

-- Returns `price`, raised to the share of its engine's time that the ticket's slots have had, so
-- that a stalled request is not cheap. Engines with a pacer are exempt: it pauses requests on
-- purpose.
function prices.at_least_slot_time(ticket, price)
  local engine = records.engine_of(ticket)
  if not engine or engine.paced then return price end
  local share = math.min(records.slots_taken(ticket) / math.max(engine.slots, 1), 1)
  return math.max(price, share * (call.now - ticket.granted) / 1000)
end

-- Of the ticket's present slice, from the engine's counts for all of its slices so far.
function prices.final(ticket, counts)
  local earlier = ticket.earlier or { prompt = 0, cached = 0, completion = 0 }
  local cached = counts.cached_is_known and counts.cached - earlier.cached
    or ticket.cached * ticket.slice
  local prompt, output = counts.prompt - earlier.prompt, counts.completion - earlier.completion
  local price = prices.of_tokens(ticket, ticket.slice, prompt, cached, math.max(output, 0))
  return prices.at_least_slot_time(
    ticket,
    price + prices.of_audio(ticket, counts.audio_seconds or 0)
  )
end

return prices
