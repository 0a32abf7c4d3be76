-- Decides which requests are chat and which users are chatting. The decision depends only on what the user
-- has recently asked of the engine.

local call, conversations, N, records = require('call'), require('conversations'), require('numbers'), require('records')
local habits, now = {}, call.now

-- Fades the recent use in `own` (a user's habits) and adds these tokens to it. One huge request is not a
-- habit, so it adds no more than the largest chat prompt would.
function habits.add_use(own, tokens)
  own.use = (own.use or 0) * math.exp(((own.used_at or now) - now) / N.USE_MEMORY) + math.min(tokens, N.CHAT_PROMPT)
  own.used_at = now
end

function habits.note_chatting(ticket)
  local key = call.prefix .. 'chatting:' .. ticket.pool
  redis.call('ZREMRANGEBYSCORE', key, '-inf', now - N.USE_MEMORY)
  redis.call('ZADD', key, now, ticket.person or ticket.user)
  redis.call('PEXPIRE', key, N.USE_MEMORY)
end

function habits.chatters(pool_name)
  return redis.call('ZCOUNT', call.prefix .. 'chatting:' .. pool_name, now - N.USE_MEMORY, '+inf')
end

-- Adds a new ticket to its user's recent use. If it is chat, it gets `chat` and `reserve_share`.
function habits.classify(ticket)
  if ticket.lane ~= 'main' or ticket.width == 0 then return end
  local own, tokens = records.habits_of(ticket), conversations.prompt_tokens(ticket)
  -- A cached token needs no reading, but it still takes memory.
  habits.add_use(own, math.max((tokens - conversations.cached_tokens(ticket) / 2) * ticket.parts, N.LEAST_USE))
  local others, was_heavy = records.live_tickets(ticket), own.heavy
  own.heavy = own.use > N.CHAT_USE or others >= N.CHAT_REQUESTS
  -- A script's first requests looked like chat.
  if own.heavy then return was_heavy or redis.call('ZREM', call.prefix .. 'chatting:' .. ticket.pool, ticket.person or ticket.user) end
  local known = math.max(ticket.least_output or 0, math.min(own.peak_output or 0, ticket.output))
  local large = tokens > N.CHAT_PROMPT or ticket.sequences * known > N.CHAT_OUTPUT or ticket.sequences > N.CHAT_CHOICES
  -- A front end's people may each be light, and together far ahead of the first in fair order.
  local lowest = ticket.person and redis.call('ZRANGE', call.prefix .. 'ready:main:' .. ticket.pool, '0', '0', 'WITHSCORES')[2]
  if large or lowest and (records.standing_of(ticket).counter - lowest) * ticket.weight > N.CHAT_USE then return end
  -- The reserve is for newcomers, so one who may stay long gets less of it.
  local may_be_long = math.max(ticket.least_output or 0, own.peak_output and 0 or ticket.output) >= N.UNKNOWN_REPLY
  ticket.chat, ticket.reserve_share = true, known > N.LONG_REPLY and 0 or (may_be_long or others > 0) and 0.5 or 1
  habits.note_chatting(ticket)
end

return habits
