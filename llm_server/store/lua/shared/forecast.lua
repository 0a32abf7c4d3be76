-- Expected waits. A busy pool grants as fast as its scarcest resource comes free.

local call, conversations, lines, N = require('call'), require('conversations'), require('lines'), require('numbers')
local reading, records, room, warm = require('reading'), require('records'), require('room'), require('warm')
local forecast = {}

-- The seconds between grants of tickets like this one. With no ticket, it is for a newcomer's small one.
function forecast.seconds_per_grant(pool, ticket)
  -- A pool that has granted nothing for longer than a ticket runs is slower than its history says.
  local turnover, per_second = math.max(pool.run_seconds or N.RUN_SECONDS, (call.now - pool.granted_at) / 1000), 0
  for id, engine in pairs(pool.engines) do
    local rate = (engine.slots - engine.reserved) / math.max(ticket and ticket.width or 1, 1) / turnover
    if ticket and engine.kv_tokens then
      local uncached = conversations.uncached_tokens(ticket, id)
      local at_once = math.floor((engine.kv_tokens - room.memory_reserve(engine)) / room.memory_needed(ticket, engine))
      local _, readers = reading.limit(ticket, engine, uncached)
      rate = math.min(rate, at_once / turnover, (readers or math.huge) / reading.seconds_for(pool, uncached))
    end
    if engine.state == 'open' or engine.state == 'drain' then per_second = per_second + rate end
  end
  return per_second > 0 and 1 / per_second or turnover
end

-- A waiting ticket's place in its own line, and the seconds it should expect to wait.
function forecast.of(ticket)
  local pool, line, user = records.pool(ticket.pool), records.line_of(ticket)
  local place, loading, is_open = redis.call('ZRANK', lines.key(line, user), ticket.id) + 1, nil, false
  for _, engine in pairs(pool.engines) do
    is_open = is_open or engine.state == 'open'
    if engine.state == 'coming' then loading = math.min(loading or math.huge, engine.load_seconds) end
  end
  if loading and not is_open then return place, loading end
  local per_grant, ready = forecast.seconds_per_grant(pool, ticket), call.prefix .. 'ready:' .. line.name
  local among_chat = ticket.chat and redis.call('ZRANK', call.prefix .. 'chat:' .. ticket.pool, ticket.id)
  if among_chat or warm.kept_for(ticket) then return place, ((among_chat or 0) + 1) * per_grant end
  local turns = ticket.lane == 'idle' and pool.waiting
    or (redis.call('ZRANK', ready, user.id) or 0) + 1 + (place - 1) * math.max(1, redis.call('ZCARD', ready))
  local at_own_limit = user.concurrent and place * (pool.run_seconds or N.RUN_SECONDS) * ticket.width / user.concurrent or 0
  -- Newcomers pass a heavy user, and only the pace of that user's own line shows how often.
  return place, math.max(turns * per_grant, at_own_limit, place * (line.pace or 0))
end

return forecast
