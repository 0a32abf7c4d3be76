-- Our model of an engine's cache, on the GPU and in RAM. Each evicts what was used longest ago, and
-- a prompt from its end. So a prompt has lost as much as all that was used after it has left no
-- room for.

local call = require('call')
local N = require('numbers')
local records = require('records')
local cache, now = {}, call.now

local function key_of(engine_id)
  return call.prefix .. 'cached:' .. engine_id
end

-- Returns the cache space, in tokens, that a sequence of this length needs in addition to its own
-- tokens. Only models with Mamba or sliding-window layers (those with a `layout`) need any.
function cache.fixed_tokens(engine, tokens)
  local layout = engine.layout
  return layout and math.ceil(layout.fixed_tokens * math.min(tokens / layout.window, 1)) or 0
end

-- RAM repeats what the GPU has, so their sizes do not add up.
function cache.room_for_conversations(engine)
  return math.max(engine.ram_tokens or 0, engine.kv_tokens or math.huge)
end

-- The tokens of the conversations whose last turn ended after `moment`.
function cache.paused_since(engine_id, moment)
  local tokens = 0
  for _, entry in ipairs(redis.call('ZRANGEBYSCORE', key_of(engine_id), '(' .. moment, '+inf')) do
    tokens = tokens + tonumber(entry:match('%d+'))
  end
  return tokens
end

-- Lists a conversation whose turn has ended. Returns its entry.
function cache.add(engine_id, tokens, ticket_id)
  local key, entry = key_of(engine_id), ('%d %s'):format(tokens, ticket_id)
  redis.call('ZADD', key, now, entry)
  redis.call('ZREMRANGEBYRANK', key, 0, -N.MOST_CACHED - 1)
  redis.call('PEXPIRE', key, N.CONVERSATION_MEMORY)
  return entry
end

-- For a conversation whose next turn starts. It then counts in the engine's `turn_memory`.
function cache.remove(history)
  if history.entry then redis.call('ZREM', key_of(history.engine), history.entry) end
end

function cache.forget_all(engine_id, engine)
  redis.call('DEL', key_of(engine_id))
  engine.emptied_at = now
end

-- Estimates how many tokens of an earlier prompt are still in its engine's cache.
function cache.surviving_tokens(history, pool)
  local engine = pool.engines[history.engine]
  if not engine or history.at <= (engine.emptied_at or 0) then return 0 end
  local tokens = history.tokens
  if engine.kv_tokens then
    local later = cache.paused_since(history.engine, history.at)
    local on_gpu = engine.kv_tokens - later - engine.memory - (engine.churn - history.churn)
    local in_ram = history.entry and (engine.ram_tokens or 0) - later - engine.turn_memory or 0
    history.cache_needed = history.entry and math.ceil(later + engine.turn_memory + tokens)
    tokens = math.max(math.min(tokens, math.max(on_gpu, in_ram)), 0)
  end
  -- A cache with Mamba or sliding-window layers can be reused only in large blocks.
  return tokens - tokens % (engine.layout and engine.layout.block or 1)
end

-- Whether conversations that are still active have pushed much of the ticket's own out of the
-- cache.
function cache.is_crowded_out(ticket)
  local history = ticket.returns and ticket.history
  local engine = history and history.entry and records.pool(ticket.pool).engines[history.engine]
  if not (engine and engine.kv_tokens) then return false end
  local others = cache.paused_since(history.engine, math.max(history.at, now - N.ACTIVE))
  local lost = others + engine.turn_memory + history.tokens - cache.room_for_conversations(engine)
  return lost > N.LONG_PROMPT
end

return cache
