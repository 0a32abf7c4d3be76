-- Reads the pools and, for the admin, some of the tickets.
-- In:  tickets (about how many), cursor (to go on with more of them)
-- Out: now, cursor, tickets {id: ticket}, pools {name: pool}. A pool also has `users` (who wait), `chatting`,
--      and two waits: `wait_seconds` for a small request of a newcomer, `long_wait_seconds` for a
--      heavy user's. An engine also has `kept_memory`.

local call, forecast, habits, lines = require('call'), require('forecast'), require('habits'), require('lines')
local N, records, warm = require('numbers'), require('records'), require('warm')
local prefix, args = call.prefix, call.args

local function has_room_for_chat(engine)
  local used, memory = engine.used, engine.memory + N.SMALL_PROMPT
  if engine.paced then used, memory = used - engine.idle_used, memory - engine.idle_memory end
  return engine.state == 'open' and used < engine.slots and memory <= (engine.kv_tokens or memory)
end

local pools = records.read_all_pools()
for name, pool in pairs(pools) do
  local has_room, by_memory = false, false
  for _, engine in pairs(pool.engines) do
    has_room, by_memory = has_room or has_room_for_chat(engine), by_memory or engine.kv_tokens
    engine.kept_memory = warm.kept_memory(engine)
  end
  pool.users, pool.chatting = redis.call('ZCARD', prefix .. 'ready:main:' .. name), habits.chatters(name)
  local newcomers = redis.call('ZCOUNT', prefix .. 'chat:' .. name, '-inf', lines.CHAT_CLASS)
  pool.wait_seconds = has_room and newcomers == 0 and 0 or (newcomers + 1) * forecast.seconds_per_grant(pool)
  local first = by_memory and lines.ready_at(0, 'main:' .. name)
  pool.long_wait_seconds = first and pool.users * forecast.seconds_per_grant(pool, first) or 0
end
local listed, cursor = {}, '0'
if args.tickets > 0 then
  local flat
  cursor, flat = unpack(redis.call('HSCAN', prefix .. 'tickets', args.cursor, 'COUNT', args.tickets))
  for i = 1, #flat, 2 do
    listed[flat[i]] = records.unpack_ticket(flat[i + 1])
    listed[flat[i]].marks = nil
  end
end
return cjson.encode({now = call.now, pools = pools, tickets = listed, cursor = cursor})
