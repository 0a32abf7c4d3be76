-- What a ticket's prompt will cost an engine: its real size, and how much of it is in the cache.
-- Both are guesses until the engine reports, and each report corrects the user's later guesses.

local call, costs, maths, N = require('call'), require('costs'), require('maths'), require('numbers')
local records = require('records')
local conversations, hashes_of, NO_HISTORY = {}, records.prefix_hashes, {tokens = 0, size = 0}

-- A conversation is known by the last prefix hash of its latest prompt.
function conversations.id_of(record)
  return hashes_of(record):sub(-costs.HASH_LENGTH)
end

local function key_of(ticket)
  return call.prefix .. 'conversations:' .. ticket.pool .. ':' .. (ticket.person or ticket.user)
end

-- Calls `visit` for each of the user's earlier prompts that this one continues, with its record and the
-- record's packed form. A prompt continues another if it starts with all of that one's prefix hashes.
local function each_earlier_turn(ticket, visit)
  for _, packed in ipairs(redis.call('LRANGE', key_of(ticket), '0', '-1')) do
    local earlier = cmsgpack.unpack(packed)
    if hashes_of(ticket):sub(1, #hashes_of(earlier)) == hashes_of(earlier) then visit(earlier, packed) end
  end
end

-- Sets `history` to the record of the longest prompt that this one continues.
function conversations.find_history(ticket)
  if not (hashes_of(ticket) and records.habits_of(ticket).remembered) then return end
  each_earlier_turn(ticket, function(earlier)
    if not ticket.history or earlier.size > ticket.history.size then ticket.history = earlier end
  end)
  if ticket.history then ticket.history.id, ticket.history.marks = conversations.id_of(ticket.history), nil end
end

-- Estimates the tokens of one of the ticket's prompts. The part shared with an earlier prompt has a known
-- count. The estimate for the rest is scaled by the user's `density` (real tokens for each estimated token).
function conversations.prompt_tokens(ticket)
  local size, known = ticket.size or ticket.prompt, ticket.history or NO_HISTORY
  if ticket.exact_size then return size end
  return math.ceil(known.tokens + math.max(size - known.size, 0) * (records.habits_of(ticket).density or 1))
end

-- Returns the cache space, in tokens, that a sequence of this length needs in addition to its own tokens.
-- Only models with Mamba or sliding-window layers (those with a `layout`) need any.
function conversations.fixed_tokens(engine, tokens)
  return engine.layout and math.ceil(engine.layout.fixed_tokens * math.min(tokens / engine.layout.window, 1)) or 0
end

-- Estimates how many of the prompt's tokens are still in this engine's cache from an earlier request. The
-- engine evicts its oldest prompt first, starting from that prompt's end.
function conversations.surviving_tokens(ticket, engine_id)
  local history = ticket.history
  local engine = history and history.engine == engine_id and records.pool(ticket.pool).engines[engine_id]
  if not engine then return 0 end
  local evicted = engine.kv_tokens and math.max(0, engine.allocated - history.safe_until) or 0
  local tokens = maths.clamp(history.total - evicted, 0, history.tokens)
  -- A cache with Mamba or sliding-window layers can be reused only in large blocks.
  return tokens - tokens % (engine.layout and engine.layout.block or 1)
end

-- Returns the prompt tokens that we count on finding in the cache of this engine, or else of the one that had
-- the conversation. This is 0 for a user whose recent prompts missed the cache where we expected hits.
function conversations.cached_tokens(ticket, engine_id)
  local trusted = ticket.history and (records.habits_of(ticket).hits or 1) >= N.TRUSTED_HITS
  return trusted and conversations.surviving_tokens(ticket, engine_id or ticket.history.engine) or 0
end

-- Updates the user's `density` (real tokens for each estimated token) from the engine's count of a prompt. A
-- higher value takes effect at once and a lower one only gradually, so alternating dense text with prose
-- gains a user little.
function conversations.learn_density(ticket, tokens)
  local habits, history = records.habits_of(ticket), ticket.history or NO_HISTORY
  local new_tokens, new_size = tokens - history.tokens, (ticket.size or 0) - history.size
  if ticket.exact_size or new_tokens < N.MEASURABLE_PROMPT or new_size < 1 then return end
  local beyond_template = (new_tokens - N.TEMPLATE_TOKENS) / new_size
  local sample = maths.clamp(math.max(beyond_template, math.min(new_tokens / new_size, 1)), 1 / N.MOST_DENSITY, N.MOST_DENSITY)
  habits.density = math.max(sample, maths.blend(habits.density, sample, N.DENSITY_STEP))
end

function conversations.learn_hits(ticket, cached)
  local habits, expected = records.habits_of(ticket), ticket.history and ticket.history.expected or 0
  if expected > N.SMALL_PROMPT then habits.hits = maths.blend(habits.hits or 1, math.min(cached / expected, 1), N.HITS_STEP) end
end

-- Records what a finished prompt leaves in the cache. The engine can take in `spare` tokens before
-- it must evict this.
function conversations.remember(ticket, engine, tokens, output, spare)
  local key = key_of(ticket)
  if ticket.history then each_earlier_turn(ticket, function(_, packed) redis.call('LREM', key, '1', packed) end) end
  local length = redis.call('LPUSH', key, cmsgpack.pack({
    marks = hashes_of(ticket), size = ticket.size, tokens = tokens, total = tokens + output,
    engine = ticket.engine, at = call.now, safe_until = engine.allocated + math.max(spare, 0),
  }))
  if length > N.CONVERSATIONS then redis.call('RPOP', key) end
  redis.call('PEXPIRE', key, N.CONVERSATION_MEMORY)
  records.habits_of(ticket).remembered = true
end

return conversations
