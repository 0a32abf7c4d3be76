-- Starts every script. ARGV[1] is the key prefix, ARGV[2] the calling process, ARGV[3] the JSON
-- arguments. Records are read once, changed in memory, and written back by `finish`.

local prefix, caller, args = ARGV[1], ARGV[2], cjson.decode(ARGV[3])
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
local DAY = 86400000
local today = math.floor(now / DAY)

local scopes, pools, tickets, changed_tickets, grants = {}, {}, {}, {}, {}

-- A user, or a key that has limits of its own.
local function scope(id)
  if not scopes[id] then
    local packed = redis.call('GET', prefix .. 'state:' .. id)
    scopes[id] = packed and cmsgpack.unpack(packed) or {
      id = id, running = 0, waiting = 0, lanes = {},
      log = '', requests = 0, tokens = 0, day = today, spent = 0, held = 0,
    }
  end
  return scopes[id]
end

local function pool(name)
  if not pools[name] then
    local packed = redis.call('HGET', prefix .. 'pools', name)
    pools[name] = packed and cmsgpack.unpack(packed) or {
      name = name, engines = {}, waiting = 0, sequence = 0, granted_at = now,
      virtual_time = {main = 0, idle = 0},
    }
  end
  return pools[name]
end

local function find_ticket(id)
  if tickets[id] == nil then
    local packed = redis.call('HGET', prefix .. 'tickets', id)
    tickets[id] = packed and cmsgpack.unpack(packed)
  end
  return tickets[id]
end

local function keep_ticket(ticket)
  tickets[ticket.id], changed_tickets[ticket.id] = ticket, ticket
end

local function delete_ticket(ticket)
  tickets[ticket.id], changed_tickets[ticket.id] = false, nil
  redis.call('HDEL', prefix .. 'tickets', ticket.id)
  redis.call('HDEL', prefix .. 'owned:' .. ticket.process, ticket.id)
end

-- The attempt number lets a process ignore a late message about an earlier grant.
local function grant_text(ticket)
  return ticket.engine and ticket.attempt .. ' ' .. ticket.engine or ''
end

local function finish(result)
  for id, record in pairs(scopes) do
    redis.call('SET', prefix .. 'state:' .. id, cmsgpack.pack(record), 'PX', '604800000')
  end
  for name, record in pairs(pools) do
    redis.call('HSET', prefix .. 'pools', name, cmsgpack.pack(record))
  end
  for id, ticket in pairs(changed_tickets) do
    redis.call('HSET', prefix .. 'tickets', id, cmsgpack.pack(ticket))
    redis.call('HSET', prefix .. 'owned:' .. ticket.process, id, grant_text(ticket))
  end
  result.grants = grants
  return cjson.encode(result)
end
