-- Reads the pools and, for the admin, some of the tickets.
-- In:  tickets (about how many), cursor (to go on with more of them)
-- Out: now, cursor, tickets {id: ticket}, pools {name: pool}. A pool also has `users` (who wait),
--      `chatting`, and two waits: `wait_seconds` for a small request of a newcomer,
--      `long_wait_seconds` for a heavy user's. An engine also has `kept_memory`: the tokens of its
--      active conversations that pause.

local cache = require('cache')
local call = require('call')
local forecast = require('forecast')
local light = require('light')
local lines = require('lines')
local N = require('numbers')
local records = require('records')
local prefix, args = call.prefix, call.args

local function has_room_for_chat(engine)
  local used, memory = engine.used, engine.memory + N.SMALL_PROMPT
  if engine.paced then
    used, memory = used - engine.idle_used, memory - engine.idle_memory
  end
  return engine.state == 'open' and used < engine.slots and memory <= (engine.kv_tokens or memory)
end

local pools = records.read_all_pools()
for name, pool in pairs(pools) do
  local has_room, by_memory = false, false
  for id, engine in pairs(pool.engines) do
    has_room = has_room or has_room_for_chat(engine)
    by_memory = by_memory or engine.kv_tokens ~= nil
    local paused = cache.paused_since(id, call.now - N.ACTIVE)
    engine.kept_memory = math.min(paused, cache.room_for_conversations(engine))
  end
  pool.users = redis.call('ZCARD', prefix .. 'ready:main:' .. name)
  pool.chatting = light.chatters(name)
  local newcomers = redis.call('ZCOUNT', prefix .. 'light:' .. name, '-inf', lines.LIGHT_CLASS)
  pool.wait_seconds = has_room and newcomers == 0 and 0 or forecast.until_ended(pool, newcomers + 1)
  pool.long_wait_seconds = by_memory and pool.users > 0 and forecast.until_ended(pool, pool.users)
    or 0
end
local listed, cursor = {}, '0'
if args.tickets > 0 then
  local flat
  cursor, flat =
    unpack(redis.call('HSCAN', prefix .. 'tickets', args.cursor, 'COUNT', args.tickets))
  for i = 1, #flat, 2 do
    listed[flat[i]] = cmsgpack.unpack(flat[i + 1])
    listed[flat[i]].prefix_hashes = nil
  end
end
return cjson.encode({ now = call.now, pools = pools, tickets = listed, cursor = cursor })
