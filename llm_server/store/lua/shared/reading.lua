-- How many heavy prompts an engine reads at a time. Such a prompt is a `reader` from its grant to
-- its first token. More would only wait inside the engine, where nobody keeps fair order. Without
-- a pacer, each would also make every step longer.

local conversations, habits, N = require('conversations'), require('habits'), require('numbers')
local reading = {}

-- Returns the name of the engine's reader counter that this prompt belongs in (long_lanes or short_lanes),
-- and that counter's maximum. Returns nothing if the prompt is not limited.
function reading.limit(ticket, engine, uncached)
  if ticket.chat or not engine.kv_tokens then return end
  local count, given = uncached > N.LONG_PROMPT and 'long_lanes' or 'short_lanes', engine.long_prompts or 1
  if engine.paced then
    if count == 'long_lanes' and ticket.lane == 'main' then return count, math.max(given, N.PACED_READERS) end
  elseif habits.chatters(ticket.pool) > 0 then
    return count, count == 'long_lanes' and given or 1
  elseif uncached * ticket.parts > N.SMALL_PROMPT then
    return count, math.max(given, N.QUIET_READERS)
  end
end

-- Returns how many parts of the ticket the limit on readers allows to start. Several tiny prompts of one list
-- count as one reader.
function reading.parts_that_fit(ticket, engine, engine_id)
  local uncached = conversations.uncached_tokens(ticket, engine_id)
  local count, most = reading.limit(ticket, engine, uncached)
  return count and (most - engine[count]) * math.max(math.floor(N.SMALL_PROMPT / uncached), 1) or math.huge
end

function reading.begin(ticket, engine, uncached)
  ticket.lane_kind = reading.limit(ticket, engine, uncached)
  if not ticket.lane_kind then return end
  ticket.prompt_lanes = math.min(ticket.batch, math.ceil(uncached * ticket.batch / N.SMALL_PROMPT))
  engine[ticket.lane_kind] = engine[ticket.lane_kind] + ticket.prompt_lanes
end

function reading.finish(ticket, engine)
  if ticket.lane_kind then engine[ticket.lane_kind] = engine[ticket.lane_kind] - ticket.prompt_lanes end
  ticket.lane_kind, ticket.prompt_lanes = nil, nil
end

return reading
