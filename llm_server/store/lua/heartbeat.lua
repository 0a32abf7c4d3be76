-- Renews the caller's lease, makes Redis agree with its tickets, and reaps dead processes.
-- In:  live {ticket id: tokens made so far, or -1 if it waits}, lease, interval (ms)
-- Out: missing {id: true}, engines_version, and the grants that the caller has not heard of
-- A counter is only ever raised here.
--#include state meter lines dispatch registry

local FORGET_ENGINE_AFTER = 600000

local function owned(process)
  local by_id, flat = {}, redis.call('HGETALL', prefix .. 'owned:' .. process)
  for i = 1, #flat, 2 do by_id[flat[i]] = flat[i + 1] end
  return by_id
end

local function raise_charge(ticket, made)
  local service = math.max(ticket.prompt + 2 * made, slot_time_service(ticket))
  if service > ticket.service then
    charge(ticket, service)
    keep_ticket(ticket)
    rank_user(scope(ticket.user))
  end
end

-- If nobody has been heard for a while, it was Redis that was away. Everyone gets time to return.
local function may_reap()
  local clock = redis.call('HMGET', prefix .. 'heartbeat', 'last', 'reap_from')
  local reap_from = tonumber(clock[2]) or 0
  if now - (tonumber(clock[1]) or 0) > 2 * args.interval then reap_from = now + 2 * args.interval end
  redis.call('HSET', prefix .. 'heartbeat', 'last', now, 'reap_from', reap_from)
  return now >= reap_from
end

redis.call('ZADD', prefix .. 'processes', now + args.lease, caller)

local missing, known = {}, owned(caller)
for id, grant in pairs(known) do
  local made = args.live[id]
  if not made then
    drop(find_ticket(id))
  elseif grant ~= '' and made < 0 then
    grants[id] = grant
  elseif grant ~= '' then
    raise_charge(find_ticket(id), made)
  elseif made >= 0 then
    missing[id] = true -- it runs, and Redis has lost its grant
  end
end
for id in pairs(args.live) do
  if not known[id] then missing[id] = true end
end

if may_reap() then
  for _, process in ipairs(redis.call('ZRANGEBYSCORE', prefix .. 'processes', '-inf', now)) do
    for id in pairs(owned(process)) do drop(find_ticket(id)) end
    remove_worker(process)
    redis.call('ZREM', prefix .. 'processes', process)
  end
  for id, record in pairs(read_engines()) do
    if record.left_at and now - record.left_at > FORGET_ENGINE_AFTER then
      leave_pool(record)
      redis.call('HDEL', prefix .. 'engines', id)
      announce_engines()
    end
  end
end
dispatch()
return finish({missing = missing, engines_version = redis.call('GET', prefix .. 'engines_version')})
