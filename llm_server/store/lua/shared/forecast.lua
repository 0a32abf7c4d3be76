-- Expected waits. A busy pool grants as fast as its room comes free.

local call, lines, N, records = require('call'), require('lines'), require('numbers'), require('records')
local room, warm = require('room'), require('warm')
local forecast = {}

-- The seconds between grants of tickets like this one. With no ticket, it is for a newcomer's small one.
function forecast.seconds_per_grant(pool, ticket)
  local at_once = 0
  for _, engine in pairs(pool.engines) do
    local fit = math.min(engine.slots - engine.reserved, ticket and math.floor(1 / room.share(ticket, engine)) or math.huge)
    if engine.state == 'open' or engine.state == 'drain' then at_once = at_once + fit end
  end
  -- A pool that has granted nothing for longer than a ticket runs is slower than its history says.
  return math.max(pool.run_seconds or N.RUN_SECONDS, (call.now - pool.granted_at) / 1000) / math.max(at_once, 1)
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
  -- Only the pace of the user's own line shows how often chat passes it, or how slowly its prompts are read.
  return place, math.max(turns * per_grant, at_own_limit, place * (line.pace or 0))
end

return forecast
