-- Warm conversations. Agents that all ran in turn would each evict the others from the cache. So a
-- conversation keeps its memory from one turn to the next, as if it were one long request, for a
-- `stay`. After that its next turn waits in fair order again.

local call, conversations, maths = require('call'), require('conversations'), require('maths')
local N, records = require('numbers'), require('records')
local warm, now = {}, call.now

-- Returns the tokens that the engine keeps for warm conversations, the number of those conversations, and the
-- time at which the first one expires. It also deletes the entries that have expired.
function warm.kept_memory(engine)
  local tokens, count, first_end = 0, 0, nil
  for id, kept in pairs(engine.kept) do
    if kept.ends <= now then
      engine.kept[id] = nil
    else
      tokens, count, first_end = tokens + kept.tokens, count + 1, math.min(first_end or kept.ends, kept.ends)
    end
  end
  return tokens, count, first_end
end

-- Returns the kept-memory entry of the conversation that this ticket continues, and its engine. Returns
-- nothing if there is no entry, if it has expired, or if another ticket has claimed it.
function warm.kept_for(ticket)
  local history = ticket.history
  local engine = history and records.pool(ticket.pool).engines[history.engine]
  local kept = engine and engine.kept[history.id]
  if kept and kept.ends > now and (kept.waiter or ticket.id) == ticket.id then return kept, engine end
end

-- A waiting ticket that is mostly in the cache keeps its conversation's memory until the stay ends.
function warm.claim(ticket)
  local kept = ticket.lane == 'main' and warm.kept_for(ticket)
  if kept and conversations.cached_tokens(ticket) > conversations.prompt_tokens(ticket) / 2 then
    kept.waiter, kept.ends = ticket.id, kept.stay_ends or kept.ends
  end
end

function warm.release(ticket)
  local kept, engine = warm.kept_for(ticket)
  if kept then engine.kept[ticket.history.id], ticket.stay_ends = nil, kept.stay_ends end
end

-- Records the finished turn as a conversation, and keeps its memory for the next turn if the user is likely
-- to return. Call it after the engine has read the prompt, and before the ticket gives back its slots and
-- memory.
function warm.end_turn(ticket, engine, tokens, output)
  if not records.prefix_hashes(ticket) or tokens <= N.SMALL_PROMPT then return end
  local habits, kept, count = records.habits_of(ticket), warm.kept_memory(engine)
  local spare = (engine.kv_tokens or 0) - engine.memory + (ticket.memory or 0) - kept - tokens - output
  conversations.remember(ticket, engine, tokens, output, spare)
  habits.returns = maths.blend(habits.returns or N.FIRST_RETURNS, ticket.history and 1 or 0, N.RETURNS_STEP)
  local is_worth_it = engine.kv_tokens and ticket.lane == 'main' and tokens > N.LONG_PROMPT and habits.returns > N.RETURNING
  -- No memory is kept for a ticket that started ahead of the first ticket in fair order, or the first one
  -- might never start.
  if not is_worth_it or ticket.passed or count >= N.MOST_KEPT then return end
  local stay_ends = ticket.stay_ends or now + N.STAY
  engine.kept[conversations.id_of(ticket)] = {
    tokens = tokens + output + conversations.fixed_tokens(engine, tokens), ends = math.min(now + N.KEEP, stay_ends), stay_ends = stay_ends,
    counter = records.standing_of(ticket).counter, weight = ticket.weight,
  }
end

return warm
