-- How many heavy prompts an engine reads at a time. Such a prompt is a `reader` from its grant to
-- its first token. More would only wait inside the engine, where nobody keeps fair order. Without
-- a pacer, each would also make every step longer.

local conversations = require('conversations')
local light = require('light')
local N = require('numbers')
local reading = {}

-- Returns how many readers the engine may have when this prompt starts, or nothing if the prompt is
-- not limited.
local function most_readers(ticket, engine, uncached)
  local given = engine.long_prompts or 1
  if ticket.light then return end
  if engine.paced then
    return ticket.lane == 'main' and uncached > N.LONG_PROMPT and math.max(given, N.PACED_READERS)
  end
  if light.chatters(ticket.pool) > 0 then return given end
  return uncached * ticket.parts > N.SMALL_PROMPT and math.max(given, N.QUIET_READERS)
end

-- Returns how many parts of the ticket the limit on readers allows to start. Several tiny prompts
-- of one list count as one reader.
function reading.parts_that_fit(ticket, engine, engine_id)
  local uncached = math.max(
    conversations.prompt_tokens(ticket) - conversations.cached_tokens(ticket, engine_id),
    1
  )
  local free = (most_readers(ticket, engine, uncached) or math.huge)
    - engine.long_readers
    - engine.short_readers
  return free * math.max(math.floor(N.SMALL_PROMPT / uncached), 1)
end

function reading.begin(ticket, engine, uncached)
  if not most_readers(ticket, engine, uncached) then return end
  ticket.reader_kind = uncached > N.LONG_PROMPT and 'long_readers' or 'short_readers'
  ticket.readers = math.min(ticket.slice, math.ceil(uncached * ticket.slice / N.SMALL_PROMPT))
  engine[ticket.reader_kind] = engine[ticket.reader_kind] + ticket.readers
end

function reading.finish(ticket, engine)
  if ticket.reader_kind then
    engine[ticket.reader_kind] = engine[ticket.reader_kind] - ticket.readers
  end
  ticket.reader_kind, ticket.readers = nil, nil
end

return reading
