-- How many heavy prompts an engine reads at a time. Such a prompt is a `reader` from its grant to
-- its first token. More would only wait inside the engine, where nobody keeps fair order. Without
-- a pacer, each would also make every step longer.

local conversations, light, N = require('conversations'), require('light'), require('numbers')
local reading = {}

-- Returns how many readers the engine may have when this prompt starts, or nothing if the prompt is not limited.
local function most_readers(ticket, engine, uncached)
  local given = engine.long_prompts or 1
  if ticket.light then return end
  if engine.paced then return ticket.lane == 'main' and uncached > N.LONG_PROMPT and math.max(given, N.PACED_READERS) end
  if light.chatters(ticket.pool) > 0 then return given end
  return uncached * ticket.parts > N.SMALL_PROMPT and math.max(given, N.QUIET_READERS)
end

-- Returns how many parts of the ticket the limit on readers allows to start. Several tiny prompts of one list
-- count as one reader.
function reading.parts_that_fit(ticket, engine, engine_id)
  local uncached = math.max(conversations.prompt_tokens(ticket) - conversations.cached_tokens(ticket, engine_id), 1)
  local free = (most_readers(ticket, engine, uncached) or math.huge) - engine.long_lanes - engine.short_lanes
  return free * math.max(math.floor(N.SMALL_PROMPT / uncached), 1)
end

function reading.begin(ticket, engine, uncached)
  if not most_readers(ticket, engine, uncached) then return end
  ticket.lane_kind = uncached > N.LONG_PROMPT and 'long_lanes' or 'short_lanes'
  ticket.prompt_lanes = math.min(ticket.batch, math.ceil(uncached * ticket.batch / N.SMALL_PROMPT))
  engine[ticket.lane_kind] = engine[ticket.lane_kind] + ticket.prompt_lanes
end

function reading.finish(ticket, engine)
  if ticket.lane_kind then engine[ticket.lane_kind] = engine[ticket.lane_kind] - ticket.prompt_lanes end
  ticket.lane_kind, ticket.prompt_lanes = nil, nil
end

return reading
