-- Whose conversations stay cached. If more of them ran in turn than the cache holds, each would
-- evict the next, and every turn would read its whole prompt again. So the turn of a conversation
-- that others have crowded out is set aside, and those that fit go on. It joins its line when
--   1. no other conversation has a turn, or there is room for it again; or
--   2. reading evicted conversations has had less than REREAD_SHARE of the time; or
--   3. it has waited for LONGEST_EVICTION, or for half as long as it may wait at all.
-- Reading it evicts the conversation that has paused longest, so all take turns.

local cache = require('cache')
local call = require('call')
local N = require('numbers')
local prices = require('prices')
local records = require('records')
local evicted, now = {}, call.now

function evicted.key(pool)
  return call.prefix .. 'evicted:' .. pool.name
end

-- The same tickets, by the time at which each has waited long enough.
local function key_by_due(pool)
  return call.prefix .. 'evicted_due:' .. pool.name
end

function evicted.due_at(ticket)
  local patience = math.min(N.LONGEST_EVICTION, 1000 * (ticket.wait_limit or math.huge) / 2)
  return math.floor((ticket.admitted or now) + patience)
end

-- The milliseconds after which reading this ticket's prompt has had only its share of the time.
function evicted.time_to_repay(ticket)
  local engines = records.open_engines(records.pool(ticket.pool))
  return 1000 * prices.expected(ticket, 1) / N.REREAD_SHARE / engines
end

function evicted.must_wait(ticket)
  if ticket.may_reread or not cache.is_crowded_out(ticket) then return false end
  return not (ticket.light and prices.expected(ticket, 1) <= N.QUICK_REREAD)
end

-- A user's tickets are spaced by their price, so many or large ones do not hold up those of others.
function evicted.set_aside(ticket)
  local pool, line = records.pool(ticket.pool), records.line_of(ticket)
  local after = line.evicted > 0 and math.max(line.evicted_until, now) or now
  line.evicted = line.evicted + 1
  line.evicted_until = after + evicted.time_to_repay(ticket) / ticket.weight
  redis.call('ZADD', evicted.key(pool), line.evicted_until, ticket.id)
  redis.call('ZADD', key_by_due(pool), evicted.due_at(ticket), ticket.id)
  pool.evicted, ticket.is_aside = pool.evicted + 1, true
  records.note_wait(ticket, 'cache')
end

function evicted.remove(ticket)
  local pool, line = records.pool(ticket.pool), records.line_of(ticket)
  redis.call('ZREM', evicted.key(pool), ticket.id)
  redis.call('ZREM', key_by_due(pool), ticket.id)
  pool.evicted, line.evicted, ticket.is_aside = pool.evicted - 1, line.evicted - 1, nil
end

-- Takes out and returns the ticket that may now join its line, if any.
function evicted.take_next(pool)
  if pool.evicted == 0 then return end
  local ticket = records.find_ticket(redis.call('ZRANGE', key_by_due(pool), '0', '0')[1])
  local overdue_at = evicted.due_at(ticket)
  if overdue_at > now then
    ticket = records.find_ticket(redis.call('ZRANGE', evicted.key(pool), '0', '0')[1])
    local reread_at = pool.reread_at or 0
    if reread_at > now and pool.turns > pool.evicted and cache.is_crowded_out(ticket) then
      return records.wake_at(math.min(reread_at, overdue_at))
    end
  end
  evicted.remove(ticket)
  ticket.may_reread, pool.reread_at = true, now + math.ceil(evicted.time_to_repay(ticket))
  return ticket
end

return evicted
