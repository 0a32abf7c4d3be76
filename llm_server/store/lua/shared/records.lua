-- The queue's records, whose fields types.lua declares. A script reads each once, and changes it in
-- memory. `save` then writes back all that have changed.

local call = require('call')
local N = require('numbers')
local version = require('version')
local records, prefix = {}, call.prefix

if not version.take_over() then
  error({ err = 'OTHER_QUEUE another release is using the queue' })
end

local SCOPE_LIFE = '604800000' -- a week

local scopes, pools, pool_list, tickets, grants = {}, {}, {}, {}, {}
local as_stored = {} -- by pool or ticket: the packed form in which it was read
local standings = {} -- by ticket, since a request asks for its own some thirty times
local wake -- when time alone will let a waiting ticket start

local function zeroed(record, names)
  for name in names:gmatch('%S+') do
    record[name] = record[name] or 0
  end
  return record
end

local function read(hash, field)
  local packed = redis.call('HGET', prefix .. hash, field)
  local record = packed and cmsgpack.unpack(packed)
  if record then as_stored[record] = packed end
  return record
end

-- Returns the record's packed form, unless it is as it was read. The order in which a table is
-- packed depends on how it was filled, so the stored one is filled in the same way again.
local function packed_if_changed(record)
  local packed, stored = cmsgpack.pack(record), as_stored[record]
  local is_unchanged = stored
    and #stored == #packed
    and cmsgpack.pack(cmsgpack.unpack(stored)) == packed
  return not is_unchanged and packed
end

-- Takes out of a scope all that belonged to the tickets of another version of the queue. What it
-- has spent stays.
local function without_tickets(scope)
  zeroed(scope, 'requests tokens spent held idle_spent idle_held')
  scope.spent, scope.idle_spent = scope.spent - scope.held, scope.idle_spent - scope.idle_held
  for name in ('running waiting held idle_running idle_waiting idle_held'):gmatch('%S+') do
    scope[name] = 0
  end
  scope.batch_running, scope.batch_waiting, scope.holds = nil, nil, nil
  scope.lanes, scope.queue = {}, version.OURS
  return scope
end

---@return Scope
function records.scope(id)
  if not scopes[id] then
    local packed = redis.call('GET', prefix .. 'state:' .. id)
    local record = packed and cmsgpack.unpack(packed) or { id = id, log = '', day = call.today }
    scopes[id] = record.queue == version.OURS and record or without_tickets(record)
  end
  return scopes[id]
end

---@return Engine
function records.new_engine()
  return zeroed(
    {},
    'slots reserved used idle_used memory idle_memory turn_memory script_memory '
      .. 'large growth long_readers short_readers churn'
  )
end

local function new_pool(name)
  local pool = { name = name, engines = {}, virtual_time = { main = 0, idle = 0 } }
  pool.granted_at, pool.paid_at = call.now, call.now
  return zeroed(
    pool,
    'waiting idle_waiting sequence running running_price paid debtors_weight turns evicted'
  )
end

---@return Pool
function records.pool(name)
  if not pools[name] then
    local record = read('pools', name) or new_pool(name)
    pools[name], pool_list[#pool_list + 1] = record, record
  end
  return pools[name]
end

-- How many GPUs' time the pool has to give. While it has none, it is taken to have one.
function records.open_engines(pool)
  local count = 0
  for _, engine in pairs(pool.engines) do
    if engine.state == 'open' and not engine.borrowed then count = count + 1 end
  end
  return math.max(count, 1)
end

---@return Pool[]
function records.touched_pools()
  return pool_list
end

---@return table<string, Pool>
function records.read_all_pools()
  for _, name in ipairs(redis.call('HKEYS', prefix .. 'pools')) do
    records.pool(name)
  end
  return pools
end

---@return Ticket
function records.find_ticket(id)
  if tickets[id] == nil then tickets[id] = read('tickets', id) end
  return tickets[id]
end

function records.add_ticket(ticket)
  tickets[ticket.id] = ticket
end

function records.delete_ticket(ticket)
  tickets[ticket.id], grants[ticket.id] = false, nil
  call.gather('HDEL', prefix .. 'tickets', ticket.id)
  call.gather('HDEL', prefix .. 'owned:' .. ticket.process, ticket.id)
end

-- Returns a scope's or a pool's `running` or `waiting` count for one lane. The lanes are counted
-- separately, so that a backlog in the idle lane does not hold up a user's chat.
function records.in_lane(holder, what, lane)
  local idle = holder['idle_' .. what]
  return lane == 'idle' and idle or holder[what] - idle
end

function records.add_in_lane(holder, what, lane, change)
  holder[what] = holder[what] + change
  if lane == 'idle' then holder['idle_' .. what] = holder['idle_' .. what] + change end
end

function records.slots_taken(ticket)
  return ticket.width * (ticket.slice or 1)
end

---@return Engine
function records.engine_of(ticket)
  return records.pool(ticket.pool).engines[ticket.engine]
end

local function has(list, wanted)
  for _, one in ipairs(list) do
    if one == wanted then return true end
  end
  return false
end

function records.serves(ticket, engine_id)
  if ticket.avoided and has(ticket.avoided, engine_id) then return false end
  local engine = records.pool(ticket.pool).engines[engine_id]
  if engine and engine.borrowed and not ticket.may_borrow then return false end
  return not ticket.only or has(ticket.only, engine_id)
end

-- The user's standing in the ticket's lane and pool, and the user.
---@return Standing, Scope
function records.standing_of(ticket)
  local known = standings[ticket] -- a spent quota may have moved the ticket to the idle lane since
  if known and known.kind == ticket.lane then return known, scopes[ticket.user] end
  local user, name = records.scope(ticket.user), ticket.lane .. ':' .. ticket.pool
  user.lanes[name] = user.lanes[name]
    or zeroed(
      { name = name, kind = ticket.lane, pool = ticket.pool },
      'counter waiting waiting_price evicted live'
    )
  standings[ticket] = user.lanes[name]
  return user.lanes[name], user
end

-- Likewise their line. It is stored in the same table.
records.line_of = records.standing_of

-- The habits of whoever sent the ticket: a front end's people each have their own.
---@return Habits
function records.habits_of(ticket)
  if not ticket.person then return (records.standing_of(ticket)) end
  local by_name, name = records.scope(ticket.person).lanes, ticket.lane .. ':' .. ticket.pool
  by_name[name] = by_name[name] or {}
  return by_name[name]
end

-- The slots that whoever sent the ticket has in its lane.
function records.running_tickets(ticket)
  return records.in_lane(records.scope(ticket.person or ticket.user), 'running', ticket.lane)
end

-- Their tickets there, running or waiting, with this one, which has just arrived or left an engine.
function records.live_tickets(ticket)
  if not ticket.person then return records.line_of(ticket).live end
  return 1
    + records.running_tickets(ticket)
    + records.in_lane(records.scope(ticket.person), 'waiting', ticket.lane)
end

-- What a ticket has waited for longest, and for how long.
function records.longest_wait(ticket)
  local present = (ticket.granted or call.now)
    - (ticket.waited_since or ticket.admitted or call.now)
  return ticket.waited_most and ticket.waited_most[2] > present and ticket.waited_most
    or { ticket.waited_for, present }
end

-- Notes what is now short for a waiting ticket.
function records.note_wait(ticket, cause)
  if ticket.waited_for == cause then return end
  if ticket.waited_for then
    ticket.waited_most, ticket.waited_since = records.longest_wait(ticket), call.now
  end
  ticket.waited_for = cause
end

local LIGHT, HEAVY, IDLE = 0, 1, 2 -- an engine's priorities

local function priority_of(ticket)
  if ticket.lane == 'idle' then return IDLE end
  return ticket.light and LIGHT or HEAVY
end

-- "ATTEMPT ENGINE JSON", read by Grant in store/queue.py. The attempt lets a process ignore a late
-- message about an earlier grant.
local function grant_text(ticket)
  if not ticket.engine then return '' end
  local pool = records.pool(ticket.pool)
  local engine = pool.engines[ticket.engine]
  -- The report of a first token ends a reading, and corrects a prompt's estimated size.
  local may_need_correction = ticket.memory and ticket.tokens - ticket.cached > N.SMALL_PROMPT
  local history = ticket.history or {}
  return ticket.attempt
    .. ' '
    .. ticket.engine
    .. ' '
    .. cjson.encode({
      parts = ticket.slice,
      reports_first_token = ticket.readers ~= nil or may_need_correction or nil,
      waited_for = ticket.waited_for and records.longest_wait(ticket)[1],
      priority = (engine.kv_tokens or engine.paced) and priority_of(ticket),
      skips_ram = engine.ram_tokens and not ticket.returns,
      cached = pool.reports_cache and ticket.cached or nil,
      paced = engine.paced,
      light = ticket.light,
      earlier_tokens = history.tokens,
      cache_needed = history.cache_needed,
      pause_seconds = history.at and math.max((ticket.admitted or call.now) - history.at, 0) / 1000,
    })
end

-- Tells the ticket's process about its grant: in the script's answer if that process is the caller,
-- and otherwise through its inbox. `text` is given when a grant from an earlier script is being
-- repeated.
function records.announce_grant(ticket, text)
  if ticket.process == call.caller then
    grants[ticket.id] = text or ''
  else
    redis.call(
      'PUBLISH',
      prefix .. 'inbox:' .. ticket.process,
      'grant ' .. ticket.id .. ' ' .. grant_text(ticket)
    )
  end
end

function records.wake_at(moment)
  wake = math.min(wake or moment, moment)
end

local function save_ticket(ticket)
  local packed = packed_if_changed(ticket)
  if not packed then return end
  local id, text = ticket.id, grant_text(ticket)
  grants[id] = grants[id] and text ~= '' and text or nil
  call.gather('HSET', prefix .. 'tickets', id, packed)
  call.gather('HSET', prefix .. 'owned:' .. ticket.process, id, text)
end

-- Writes back what has changed, and adds the caller's grants and `wake_in` to its answer.
function records.save(result)
  for _, ticket in pairs(tickets) do
    if ticket then save_ticket(ticket) end
  end
  call.write_gathered()
  for id, record in pairs(scopes) do
    redis.call('SET', prefix .. 'state:' .. id, cmsgpack.pack(record), 'PX', SCOPE_LIFE)
  end
  for name, record in pairs(pools) do
    local packed = packed_if_changed(record)
    if packed then redis.call('HSET', prefix .. 'pools', name, packed) end
  end
  result.grants, result.wake_in = grants, wake and math.max(wake - call.now, 1)
  return result
end

function records.finish(result)
  return cjson.encode(records.save(result))
end

return records
