-- Reads the pools and, for the admin, some of the tickets.
-- In:  tickets (about how many)
-- Out: now, pools {name: pool with `users` and `wait_seconds`}, tickets {id: ticket}
--#include state meter lines forecast

for _, name in ipairs(redis.call('HKEYS', prefix .. 'pools')) do
  local own_pool, room = pool(name), false
  for _, engine in pairs(own_pool.engines) do
    room = room or (engine.state == 'open' and engine.used < engine.slots)
  end
  own_pool.users = redis.call('ZCARD', prefix .. 'ready:main:' .. name)
  -- What someone who arrives now with nothing running should expect.
  local newcomers = redis.call('ZCARD', prefix .. 'fresh:main:' .. name)
  own_pool.wait_seconds = room and newcomers == 0 and 0 or (newcomers + 1) * seconds_per_grant(own_pool)
end
if args.tickets > 0 then
  local flat = redis.call('HSCAN', prefix .. 'tickets', 0, 'COUNT', args.tickets)[2]
  for i = 1, #flat, 2 do tickets[flat[i]] = cmsgpack.unpack(flat[i + 1]) end
end
return cjson.encode({now = now, pools = pools, tickets = tickets})
