-- What a ticket's prompt will cost an engine: its real size, and how much of it is in the cache.
-- Both are guesses until the engine reports, and each report corrects the user's later guesses.

local cache = require('cache')
local call = require('call')
local costs = require('costs')
local maths = require('maths')
local N = require('numbers')
local records = require('records')
local conversations, NO_HISTORY = {}, { tokens = 0, size = 0 }

local surviving = {} -- by ticket, since one script asks many times

local function key_of(ticket)
  return call.prefix .. 'conversations:' .. ticket.pool .. ':' .. (ticket.person or ticket.user)
end

-- Returns the share of an earlier prompt with which the ticket's starts, if that is all of it or
-- nearly all. The ticket then continues that prompt.
local function continued_share(ticket, earlier)
  local hashes = earlier.prefix_hashes
  for rewritten = 0, math.min(N.REWRITTEN_HASHES, #hashes / costs.HASH_LENGTH - 1) do
    local length = #hashes - rewritten * costs.HASH_LENGTH
    if ticket.prefix_hashes:sub(1, length) == hashes:sub(1, length) then
      return rewritten == 0 and 1 or costs.PREFIX_GROWTH ^ -(rewritten + 1)
    end
  end
end

-- Calls `visit` for each of the user's earlier prompts that this one continues, with its record,
-- cut to the part that they share, and the record's packed form.
local function each_earlier_turn(ticket, visit)
  for _, packed in ipairs(redis.call('LRANGE', key_of(ticket), '0', '-1')) do
    local earlier = cmsgpack.unpack(packed)
    local share = continued_share(ticket, earlier)
    if share then
      earlier.tokens = math.floor(earlier.tokens * share)
      earlier.size = math.floor(earlier.size * share)
      earlier.prefix_hashes = nil
      visit(earlier, packed)
    end
  end
end

-- Sets `history` to the record of the longest prompt that this one continues.
function conversations.find_history(ticket)
  if not (ticket.prefix_hashes and records.habits_of(ticket).remembered) then return end
  each_earlier_turn(ticket, function(earlier)
    if not ticket.history or earlier.size > ticket.history.size then ticket.history = earlier end
  end)
end

-- Whether the prompt is worth keeping in the cache: it is long, and likely to come back.
function conversations.will_return(ticket)
  if ticket.lane ~= 'main' or not ticket.prefix_hashes then return false end
  local is_usual = (records.habits_of(ticket).returns or N.FIRST_RETURNS) > N.RETURNING
  return (ticket.history ~= nil or is_usual) and conversations.prompt_tokens(ticket) > N.LONG_PROMPT
end

-- Estimates the tokens of one of the ticket's prompts. The part shared with an earlier prompt has a
-- known count. The estimate for the rest is scaled by the user's `density` (real tokens for each
-- estimated token).
function conversations.prompt_tokens(ticket)
  local size, known = ticket.size, ticket.history or NO_HISTORY
  if ticket.exact_size then return size end
  return math.ceil(
    known.tokens + math.max(size - known.size, 0) * (records.habits_of(ticket).density or 1)
  )
end

-- Estimates how many of the prompt's tokens are still in this engine's cache from an earlier
-- request.
function conversations.surviving_tokens(ticket, engine_id)
  local history = ticket.history
  if not history or history.engine ~= engine_id then return 0 end
  surviving[ticket] = surviving[ticket]
    or cache.surviving_tokens(history, records.pool(ticket.pool))
  return math.min(surviving[ticket], conversations.prompt_tokens(ticket))
end

-- Returns the prompt tokens that we count on finding in the cache of this engine, or else of the
-- one that had the conversation. This is 0 for a user whose recent prompts missed the cache where
-- we expected hits.
function conversations.cached_tokens(ticket, engine_id)
  local trusted = ticket.history and (records.habits_of(ticket).hits or 1) >= N.TRUSTED_HITS
  return trusted and conversations.surviving_tokens(ticket, engine_id or ticket.history.engine) or 0
end

-- Updates the user's `density` (real tokens for each estimated token) from the engine's count of a
-- prompt. A higher value takes effect at once and a lower one only gradually, so alternating dense
-- text with prose gains a user little.
function conversations.learn_density(ticket, tokens)
  local habits, history = records.habits_of(ticket), ticket.history or NO_HISTORY
  local new_tokens, new_size = tokens - history.tokens, ticket.size - history.size
  if ticket.exact_size or new_tokens <= N.TEMPLATE_TOKENS or new_size < 1 then return end
  local beyond_template = (new_tokens - N.TEMPLATE_TOKENS) / new_size
  local sample = maths.clamp(
    math.max(beyond_template, math.min(new_tokens / new_size, 1)),
    1 / N.MOST_DENSITY,
    N.MOST_DENSITY
  )
  habits.density = math.max(sample, maths.blend(habits.density, sample, N.DENSITY_STEP))
end

function conversations.learn_hits(ticket, cached)
  local habits = records.habits_of(ticket)
  local expected = ticket.history and ticket.history.expected or 0
  if expected > N.SMALL_PROMPT then
    habits.hits = maths.blend(habits.hits or 1, math.min(cached / expected, 1), N.HITS_STEP)
  end
end

-- Records what a finished prompt leaves in the cache, in place of the turns that it continues.
function conversations.remember(ticket, engine, tokens, output)
  if not ticket.prefix_hashes or tokens <= N.SMALL_PROMPT then return end
  local key, habits = key_of(ticket), records.habits_of(ticket)
  if ticket.history then
    each_earlier_turn(ticket, function(earlier, packed)
      redis.call('LREM', key, '1', packed)
      cache.remove(earlier)
    end)
  end
  local space = tokens + output + cache.fixed_tokens(engine, tokens)
  local length = redis.call(
    'LPUSH',
    key,
    cmsgpack.pack({
      prefix_hashes = ticket.prefix_hashes,
      size = ticket.size,
      tokens = tokens,
      engine = ticket.engine,
      at = call.now,
      churn = engine.churn,
      entry = ticket.returns and engine.kv_tokens and cache.add(ticket.engine, space, ticket.id)
        or nil,
    })
  )
  if length > N.CONVERSATIONS then redis.call('RPOP', key) end
  redis.call('PEXPIRE', key, N.CONVERSATION_MEMORY)
  habits.remembered = true
  habits.returns =
    maths.blend(habits.returns or N.FIRST_RETURNS, ticket.history and 1 or 0, N.RETURNS_STEP)
end

return conversations
